/* A job's name: what all of its ranks say alike, and no other job's do. Ranks with different names
 * never meet. bpsr(7) says where the parts come from. */
#ifndef BPSR_NET_NAME_H
#define BPSR_NET_NAME_H

#include "base/host.h"
#include "net/codec.h"
#include "net/endpoint.h"
#include "reactor/socket.h"

enum {
    BPSR_MOST_MASTER_ADDRESSES = 32
};

/* Compared by the hash of the whole text, and shown by as much of it as fits. Zero is absent. */
struct bpsr_name_part {
    struct bpsr_id hash;
    char text[112];
};

/* MASTER_ADDR and MASTER_PORT. Nodes may spell the host differently, so it comes with what it
 * means to this one. */
struct bpsr_master {
    struct bpsr_endpoint endpoint;
    struct bpsr_id machine; /* This node's bpsr_host_id if it is the master, and otherwise zero. */
    uint32_t has_all_ranks; /* So the same spelling on another machine is another job's. */
    uint32_t address_count; /* All of this machine's if it is the master; else the host's. */
    struct bpsr_ip addresses[BPSR_MOST_MASTER_ADDRESSES];
};

struct bpsr_job_name {
    struct bpsr_name_part id, nonce; /* BPSR_JOB_ID and BPSR_JOB_NONCE. */
    struct bpsr_name_part launch;    /* From a launcher that spans the job, as is master. */
    struct bpsr_master master;
};

struct bpsr_name_part bpsr_name_part(const char *text);

static inline bool bpsr_name_part_is_set(const struct bpsr_name_part *part) {
    return part->text[0] != '\0';
}

/* The first takes this machine for the master, and is not for a reactor. The second corrects that,
 * once the host has been looked up. */
void bpsr_master_presume_here(struct bpsr_master *master);
void bpsr_master_locate(struct bpsr_master *master, const struct bpsr_lookup *lookup);

static inline bool bpsr_master_is_here(const struct bpsr_master *master) {
    return !bpsr_id_equal(master->machine, (struct bpsr_id){0});
}

bool bpsr_job_name_is_empty(const struct bpsr_job_name *name);

/* Masters that are spelled alike but resolve differently are the same, unless other jobs are
 * expected: each may call its own localhost. */
bool bpsr_job_names_match(const struct bpsr_job_name *a, const struct bpsr_job_name *b,
                          bool expects_others);

struct bpsr_job_label {
    char text[288];
};

/* Such as: job "resnet SLURM_JOB_ID=7 SLURM_STEP_ID=0", or: a job without a name. */
struct bpsr_job_label bpsr_job_label(const struct bpsr_job_name *name);

/* What stands between the quotes; empty for a job without a name. */
struct bpsr_job_label bpsr_job_name_text(const struct bpsr_job_name *name);

void bpsr_code_job_name(struct bpsr_codec *codec, struct bpsr_job_name *name);

#endif
