/* Every variable that bpsr reads, parsed once from one table. See bpsr-env(7).
 * A loaded bpsr_settings owns no memory, never changes, and may be copied and read anywhere. */
#ifndef BPSR_BASE_SETTINGS_H
#define BPSR_BASE_SETTINGS_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#include "base/error.h"

enum {
    BPSR_UNSET = -1, /* The value of a number or a choice that has no default and wasn't given. */
    BPSR_TEXT_BYTES = 256,
    BPSR_PATH_BYTES = 1024,
    BPSR_TOKEN_BYTES = 1024,
    BPSR_MAX_CORES = 64,
    BPSR_MAX_RANKS = 16384,
    BPSR_MAX_SERVERS = 4096,
    BPSR_LARGEST_SHARE = 10000,
    BPSR_MAX_VARIABLES = 224,
};

enum bpsr_role {
    BPSR_ROLE_WORKER,
    BPSR_ROLE_SERVER,
    BPSR_ROLE_SCHEDULER,
};

enum bpsr_io_choice {
    BPSR_IO_AUTO,
    BPSR_IO_URING,
    BPSR_IO_LIBEVENT,
};

enum bpsr_source {
    BPSR_FROM_DEFAULT,
    BPSR_FROM_ENVIRONMENT,
    BPSR_FROM_CALLER, /* A flag, or bpsr_config. */
};

/* Those who load the settings, as bits. */
enum bpsr_reader {
    BPSR_READ_BY_WORKER = 1 << 0, /* libbpsr. */
    BPSR_READ_BY_SERVER = 1 << 1,
    BPSR_READ_BY_SCHEDULER = 1 << 2,
    BPSR_READ_BY_LAUNCHER = 1 << 3,
    BPSR_READ_BY_BENCH = 1 << 4,
    BPSR_READ_BY_STATUS = 1 << 5,
};

/* Other people's launchers, in order of precedence. */
enum bpsr_launcher {
    BPSR_TORCHRUN,
    BPSR_HOROVOD,
    BPSR_OPEN_MPI,
    BPSR_MVAPICH,
    BPSR_PMI,
    BPSR_JSRUN,
    BPSR_FLUX,
    BPSR_SLURM,
    BPSR_PALS,
    BPSR_PMIX,
    BPSR_LAUNCHERS,
};

/* What one kind of launcher says about this process. */
struct bpsr_launcher_view {
    int64_t rank, size, local_rank, local_size;
};

/* Numbers, booleans, choices and durations are all int64_t. Unset text is empty. */
struct bpsr_settings {
    /* The job. */
    int64_t role; /* A bpsr_role. */
    int64_t machine_count, server_count, machine_id;
    char root_host[BPSR_TEXT_BYTES];
    int64_t root_port;
    int64_t embedded_port;
    int64_t force_distributed;
    int64_t min_size, persist;
    char job_id[BPSR_TEXT_BYTES];
    char job_nonce[BPSR_TEXT_BYTES];
    char launch_id[BPSR_TEXT_BYTES];
    char notify_socket[BPSR_TEXT_BYTES];
    char token[BPSR_TOKEN_BYTES]; /* The user's: from BPSR_TOKEN, or read from token_file. */
    char token_file[BPSR_PATH_BYTES];
    char launch_token[BPSR_TEXT_BYTES];
    char config_home[BPSR_PATH_BYTES], home[BPSR_PATH_BYTES];
    int64_t open, encrypt;

    /* This node. */
    char node_host[BPSR_TEXT_BYTES];
    char interface[BPSR_TEXT_BYTES];
    int64_t node_port, published_port;
    int64_t server_memory_bytes, job_memory_bytes;
    int64_t io; /* A bpsr_io_choice. */
    int64_t cores, server_cores;
    char reactor_cpus[BPSR_TEXT_BYTES];
    int64_t embed_server, shared_memory, board;
    char kernels[BPSR_TEXT_BYTES];
    char congestion[BPSR_TEXT_BYTES];
    int64_t rdma, ucx; /* The second sets the first. */
    char rdma_device[BPSR_TEXT_BYTES];
    int64_t partition_bytes, credit_partitions;
    int64_t nccl, pinned_bytes;

    int64_t server_share; /* In percent of a worker's link. */
    char compression[BPSR_TEXT_BYTES];
    int64_t least_compressed_bytes, feedback_bytes;
    int64_t asynchronous, staleness;
    int64_t join_timeout_ns, peer_timeout_ns, op_timeout_ns;
    int64_t join_spent_ns;       /* The part of the first that a rendezvous has used. */
    bool has_rendezvous_timeout; /* The first is that, and BPSR_JOIN_TIMEOUT has no say. */
    int64_t log_level, log_hide_time, ps_verbose;
    char counters_dir[BPSR_PATH_BYTES];
    char metrics[BPSR_TEXT_BYTES];
    char sampled[BPSR_TEXT_BYTES];
    int64_t telemetry_on, trace_on, trace_first, trace_last;
    char trace_dir[BPSR_PATH_BYTES];

    /* Launchers. */
    struct bpsr_launcher_view byteps, launchers[BPSR_LAUNCHERS];
    char master_host[BPSR_TEXT_BYTES];
    int64_t master_port;
    char torchrun_id[BPSR_TEXT_BYTES];
    int64_t torchrun_restarts;
    char horovod_host[BPSR_TEXT_BYTES], horovod_port[BPSR_TEXT_BYTES];
    char pmix_namespace[BPSR_TEXT_BYTES];
    char pmi_job[BPSR_TEXT_BYTES];
    int64_t pmi_fd;
    char pals_job[BPSR_TEXT_BYTES];
    char flux_job[BPSR_TEXT_BYTES];
    int64_t flux_node_count;
    int64_t slurm_job, slurm_step, slurm_restarts, slurm_node_count;
    char slurm_nodes[BPSR_TEXT_BYTES], slurm_terminal[BPSR_TEXT_BYTES];
    char tf_config[BPSR_PATH_BYTES], sagemaker_hosts[BPSR_TEXT_BYTES];
    int64_t batch_node_count;

    /* bpslaunch. */
    char visible_devices[BPSR_PATH_BYTES];
    char cuda_devices[BPSR_PATH_BYTES];
    int64_t enable_gdb;
    int64_t numa_on, multithreaded_cpu, rank_quota, root_quota;
    char visible_cpus[BPSR_PATH_BYTES];
    char cpu_blacklist[BPSR_PATH_BYTES];

    /* bpsr-bench, standing in for ps-lite's benchmark. */
    int64_t bench_keys_per_server, bench_log_rounds, bench_total_rounds;

    uint8_t sources[BPSR_MAX_VARIABLES]; /* A bpsr_source for each row of the table. */
    const char *refused; /* After a failed load: the variable at fault, or NULL. Static. */
};

/* Parses environment, then overrides. Each is a NULL-ended array of "NAME=value", or NULL.
 * An empty value counts as unset, and so does a bad one in the environment, if none of readers has
 * a use for its variable. Returns 0 or BPSR_ERR_CONFIG. */
int bpsr_settings_load_for(unsigned readers, struct bpsr_settings *settings,
                           const char *const *environment, const char *const *overrides,
                           struct bpsr_fault *fault);

/* The same for BPSR_READ_BY_WORKER. */
int bpsr_settings_load(struct bpsr_settings *settings, const char *const *environment,
                       const char *const *overrides, struct bpsr_fault *fault);

/* These two take a name of the table. The text is empty if the variable has no value. */
enum bpsr_source bpsr_settings_source(const struct bpsr_settings *settings, const char *name);
void bpsr_settings_text(const struct bpsr_settings *settings, const char *name, char *out,
                        size_t capacity);

/* For messages: what has set join_timeout_ns. */
static inline const char *bpsr_settings_join_limit(const struct bpsr_settings *settings) {
    return settings->has_rendezvous_timeout ? "the program's timeout" : "BPSR_JOIN_TIMEOUT";
}

/* Writes one "NAME=value" line for each variable, with its source and help. Hides the token. */
void bpsr_settings_print(const struct bpsr_settings *settings, FILE *out);

/* The variable that an unknown name of this length is most likely a typo of, or NULL. */
const char *bpsr_settings_nearest(const char *name, size_t length);

/* Logs the variables that were given but have no effect, and those that look mistyped. */
struct bpsr_log;
void bpsr_settings_report(const struct bpsr_settings *settings, const char *const *environment,
                          const struct bpsr_log *log);

#endif
