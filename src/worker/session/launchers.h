/* Which launcher's variables give this process its rank, and which name its job. bpsr(7) gives the
 * rules. Not on a reactor. */
#ifndef BPSR_WORKER_LAUNCHERS_H
#define BPSR_WORKER_LAUNCHERS_H

#include "base/settings.h"

struct bpsr_launch {
    /* Without a size, the scheduler counts, by BytePS's variables. */
    struct bpsr_launcher_view view;
    int64_t machine_id; /* DMLC_WORKER_ID, or the rank of a launcher that starts the machines. */
    int64_t node_count; /* The launcher's own count of machines, or BPSR_UNSET. */
    bool is_slurm_step; /* So its first host is rank 0's. */
    bool has_master;    /* MASTER_ADDR and MASTER_PORT are part of the job's name. */
    char name[BPSR_PATH_BYTES]; /* The rest that the launcher adds to it. */
    char source[96];            /* Such as "RANK and WORLD_SIZE". */
};

/* Returns 0, or BPSR_ERR_CONFIG if the variables are incomplete or disagree. */
int bpsr_launch_find(struct bpsr_launch *launch, const bpsr_config *config,
                     const struct bpsr_settings *settings, struct bpsr_fault *fault);

/* For a process that goes to no bpsr-sched. If it would train without peers that other variables
 * show, with every sum succeeding, this refuses it. */
int bpsr_launch_check_alone(const struct bpsr_launch *launch, const struct bpsr_settings *settings,
                            struct bpsr_fault *fault);

#endif
