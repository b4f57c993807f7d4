#include "base/variables.h"

#include <string.h>

#include "base/parse.h"
#include "base/settings.h"
#include "base/util.h"

#define FIELD(field)                                                                               \
    .offset = offsetof(struct bpsr_settings, field),                                               \
    .bytes = sizeof(((struct bpsr_settings *)0)->field)
#define RANGED(type, field, low, high)                                                             \
    .kind = BPSR_VARIABLE_##type, FIELD(field), .least = (low), .most = (high)
#define INTEGER(field, low, high) RANGED(INTEGER, field, low, high)
#define BOOLEAN(field) RANGED(BOOLEAN, field, 0, 1)
#define DURATION(field) RANGED(DURATION, field, 100 * BPSR_MILLISECOND, 4000000 * BPSR_SECOND)
#define CHOICE(field, words) .kind = BPSR_VARIABLE_CHOICE, FIELD(field), .choices = (words)
#define TEXT(field) .kind = BPSR_VARIABLE_TEXT, FIELD(field)
#define LABEL(field) .kind = BPSR_VARIABLE_LABEL, FIELD(field)
#define RANK(field) INTEGER(field, 0, BPSR_MAX_RANKS - 1)
#define SIZE(field) INTEGER(field, 1, BPSR_MAX_RANKS)
/* Some launchers set -1 to mean "not distributed". */
#define THEIRS(field) INTEGER(field, BPSR_UNSET, UINT32_MAX)
#define NO_EFFECT .kind = BPSR_VARIABLE_NO_EFFECT, .help = "accepted, with no effect"

const struct bpsr_variable bpsr_variables[] = {
    {"DMLC_PS_ROOT_URI", TEXT(root_host), .help = "the scheduler's host, or host:port"},
    {"DMLC_PS_ROOT_PORT", INTEGER(root_port, 1, 65535), .initial = "9000",
     .help = "the scheduler's port"},
    {"DMLC_NUM_WORKER", SIZE(machine_count), .help = "worker machines in the job"},
    {"DMLC_NUM_SERVER", INTEGER(server_count, 0, BPSR_MAX_SERVERS),
     .help = "servers that the scheduler waits for (none, if no node says)"},
    {"DMLC_WORKER_ID", RANK(machine_id), .help = "this machine's number, from 0"},
    {"DMLC_ROLE", CHOICE(role, "worker|server|scheduler"),
     .help = "what bpslaunch and bpsr-bench start"},
    {"BYTEPS_FORCE_DISTRIBUTED", BOOLEAN(force_distributed), .initial = "0",
     .help = "use the scheduler and servers even with one machine"},
    {"BPSR_MIN_SIZE", SIZE(min_size),
     .help = "make the job elastic: it outlives losses while it has this many ranks"},
    {"BPSR_PERSIST", BOOLEAN(persist), .initial = "0",
     .help = "a daemon serves one job after another"},
    {"BPSR_PORT", INTEGER(embedded_port, 1, 65535), .initial = "auto",
     .help = "the port of a scheduler embedded in rank 0"},
    {"BPSR_JOB_ID", "BYTEPS_JOB_ID", TEXT(job_id), .help = "a name that all the job's nodes share"},
    {"BPSR_LAUNCH_ID", TEXT(launch_id), .help = "set by bpslaunch, to tell its ranks from others"},
    {"BPSR_TOKEN", .kind = BPSR_VARIABLE_SECRET, FIELD(token), .help = "the job's shared secret"},
    {"BPSR_TOKEN_FILE", TEXT(token_file), .help = "a file that holds the secret"},

    {"DMLC_NODE_HOST", TEXT(node_host),
     .help = "the host, or host:port, that this node's server publishes"},
    {"DMLC_INTERFACE", TEXT(interface), .help = "the interface whose address it publishes"},
    {"DMLC_PORT", INTEGER(node_port, 0, 65535), .initial = "auto",
     .help = "the port of this node's server"},
    {"BPSR_EMBED_SERVER", BOOLEAN(embed_server), .initial = "auto",
     .help = "0: this worker never sums for others"},
    {"BPSR_SERVER_MEMORY", RANGED(BYTES, server_memory_bytes, 1, INT64_MAX), .initial = "8G",
     .help = "the most that this node's server holds for unfinished operations"},
    {"BPSR_SHM", BOOLEAN(shared_memory), .initial = "1",
     .help = "0 uses sockets in place of shared memory"},
    {"BPSR_IO", CHOICE(io, "auto|uring|libevent"), .initial = "auto",
     .help = "the back end: auto, uring or libevent"},
    {"BPSR_CORES", INTEGER(cores, 1, BPSR_MAX_CORES), .initial = "auto",
     .help = "reactors in this process"},
    {"BYTEPS_SERVER_ENGINE_THREAD", INTEGER(server_cores, 1, BPSR_MAX_CORES),
     .help = "reactors in bpsr-server, unless BPSR_CORES is set"},
    {"BPSR_REACTOR_CPUS", TEXT(reactor_cpus), .help = "a CPU for each reactor, such as 2,4-6"},
    {"BPSR_KERNELS", TEXT(kernels), .initial = "auto",
     .help = "the instruction set for sums: auto, scalar, avx2, avx512 or neon"},
    {"BPSR_TCP_CONGESTION", TEXT(congestion), .initial = "auto",
     .help = "the lanes' congestion control: auto, system, or an algorithm's name"},
    {"DMLC_ENABLE_RDMA", BOOLEAN(rdma), .choices = "ibverbs|fabric|ucx", .off_words = "zmq|tcp",
     .initial = "0", .help = "lanes between machines use libfabric"},
    {"DMLC_ENABLE_UCX", BOOLEAN(ucx), .initial = "0", .help = "1 is DMLC_ENABLE_RDMA=1"},
    {"BPSR_RDMA_DEVICE", TEXT(rdma_device), .help = "the device for RDMA, such as mlx5_0"},
    {"BYTEPS_PARTITION_BYTES", RANGED(BYTES, partition_bytes, 1, INT64_MAX), .initial = "auto",
     .help = "the largest partition"},
    {"BYTEPS_SCHEDULING_CREDIT", INTEGER(credit_partitions, 0, 1000000), .initial = "0",
     .help = "partitions that a rank keeps unanswered; 0 measures the link"},
    {"BPSR_NCCL", BOOLEAN(nccl), .initial = "auto",
     .help = "NCCL among a machine's GPUs: 0 never, 1 or else fail"},
    {"BPSR_PINNED_BYTES", RANGED(BYTES, pinned_bytes, 1, 1024 * BPSR_GIB), .initial = "64M",
     .help = "pinned host memory for a rank's CUDA tensors"},
    {"BPSR_SERVER_SHARE", INTEGER(server_share, 1, BPSR_LARGEST_SHARE), .initial = "auto",
     .help = "this bpsr-server's rate, in percent of a worker's; auto measures it"},
    {"BPSR_COMPRESSION", TEXT(compression), .initial = "none",
     .help = "for gradients: bf16, fp16, int8, onebit, topk:K, randomk:K or dithering:K"},
    {"BYTEPS_MIN_COMPRESS_BYTES", RANGED(BYTES, least_compressed_bytes, 0, INT64_MAX),
     .initial = "65536", .help = "smaller tensors are never compressed"},
    {"BPSR_FEEDBACK_MEMORY", RANGED(BYTES, feedback_bytes, 1, INT64_MAX), .initial = "64G",
     .help = "the most that a rank holds for error feedback and momentum"},
    {"BYTEPS_ENABLE_ASYNC", BOOLEAN(asynchronous), .initial = "auto",
     .help = "DistributedOptimizer trains asynchronously"},
    {"BPSR_STALENESS", INTEGER(staleness, 0, 1000000), .initial = "0",
     .help = "updates by which a rank may be ahead of the slowest; 0 is no bound"},
    {"BPSR_JOIN_TIMEOUT", DURATION(join_timeout_ns), .initial = "300",
     .help = "seconds for the job to assemble"},
    {"BPSR_PEER_TIMEOUT", DURATION(peer_timeout_ns), .initial = "10",
     .help = "seconds of silence after which a peer is dead"},
    {"BPSR_OP_TIMEOUT", DURATION(op_timeout_ns), .initial = "1800",
     .help = "seconds that a live peer may be late"},
    {"BPSR_LOG_LEVEL", "BYTEPS_LOG_LEVEL",
     CHOICE(log_level, "trace|debug|info|warning|error|fatal"), .initial = "warning",
     .help = "trace, debug, info, warning, error or fatal"},
    {"BYTEPS_LOG_HIDE_TIME", BOOLEAN(log_hide_time), .initial = "0",
     .help = "leave the time out of log lines"},
    {"PS_VERBOSE", INTEGER(ps_verbose, 0, 100), .initial = "0",
     .help = "1 logs connections, and 2 every frame"},
    {"BPSR_COUNTERS_DIR", TEXT(counters_dir),
     .help = "a folder where each node writes its counters at the end"},
    {"BPSR_METRICS_PORT", TEXT(metrics),
     .help = "the port, or host:port, of the scheduler's Prometheus metrics"},
    {"BYTEPS_TRACE_ON", BOOLEAN(trace_on), .initial = "0", .help = "record a timeline"},
    {"BYTEPS_TRACE_START_STEP", INTEGER(trace_first, 1, INT64_MAX), .initial = "10",
     .help = "each name's first call in it"},
    {"BYTEPS_TRACE_END_STEP", INTEGER(trace_last, 1, INT64_MAX), .initial = "20",
     .help = "its last"},
    {"BYTEPS_TRACE_DIR", TEXT(trace_dir), .initial = "./trace", .help = "the timeline's folder"},
    {"BYTEPS_DEBUG_SAMPLE_TENSOR", TEXT(sampled),
     .help = "a name or a partition's key, whose values are logged after each stage"},
    {"BYTEPS_TELEMETRY_ON", BOOLEAN(telemetry_on), .initial = "1",
     .help = "keep samples for get_pushpull_speed"},

    {"BYTEPS_GLOBAL_RANK", RANK(byteps.rank),
     .help = "replaces the rank that the scheduler counts"},
    {"BYTEPS_LOCAL_RANK", RANK(byteps.local_rank), .help = "this rank's number on its machine"},
    {"BYTEPS_LOCAL_SIZE", SIZE(byteps.local_size), .help = "ranks on this machine"},
    {"RANK", THEIRS(torchrun.rank), .help = "torchrun's rank"},
    {"WORLD_SIZE", THEIRS(torchrun.size), .help = "torchrun's size"},
    {"LOCAL_RANK", THEIRS(torchrun.local_rank), .help = "torchrun's local rank"},
    {"LOCAL_WORLD_SIZE", THEIRS(torchrun.local_size), .help = "torchrun's local size"},
    {"MASTER_ADDR", LABEL(master_host), .help = "rank 0's host"},
    {"MASTER_PORT", INTEGER(master_port, 0, 65535), .help = "torch's port, which bpsr avoids"},
    {"TORCHELASTIC_RUN_ID", LABEL(torchrun_id), .help = "torchrun's name for the job"},
    {"OMPI_COMM_WORLD_RANK", THEIRS(open_mpi.rank), .help = "Open MPI's rank"},
    {"OMPI_COMM_WORLD_SIZE", THEIRS(open_mpi.size), .help = "Open MPI's size"},
    {"OMPI_COMM_WORLD_LOCAL_RANK", THEIRS(open_mpi.local_rank), .help = "Open MPI's local rank"},
    {"OMPI_COMM_WORLD_LOCAL_SIZE", THEIRS(open_mpi.local_size), .help = "Open MPI's local size"},
    {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", LABEL(pmix_namespace),
     .help = "Open MPI's name for the job"},
    {"PMI_RANK", THEIRS(pmi.rank), .help = "PMI's rank"},
    {"PMI_SIZE", THEIRS(pmi.size), .help = "PMI's size"},
    {"MPI_LOCALRANKID", THEIRS(pmi.local_rank), .help = "PMI's local rank"},
    {"MPI_LOCALNRANKS", THEIRS(pmi.local_size), .help = "PMI's local size"},
    {"PMI_JOBID", LABEL(pmi_job), .help = "PMI's name for the job"},
    {"SLURM_PROCID", THEIRS(slurm.rank), .help = "a Slurm step's rank"},
    {"SLURM_STEP_NUM_TASKS", THEIRS(slurm.size), .help = "a Slurm step's size"},
    {"SLURM_LOCALID", THEIRS(slurm.local_rank), .help = "a Slurm step's local rank"},
    {"SLURM_STEP_NUM_NODES", THEIRS(slurm_node_count), .help = "a Slurm step's machines"},
    {"SLURM_STEP_NODELIST", LABEL(slurm_nodes), .help = "a Slurm step's hosts"},
    {"SLURM_JOB_ID", THEIRS(slurm_job), .help = "Slurm's job number"},
    {"SLURM_STEP_ID", INTEGER(slurm_step, INT32_MIN, UINT32_MAX), .help = "Slurm's step number"},

    {"CUDA_VISIBLE_DEVICES", LABEL(cuda_devices),
     .help = "the launchers start a rank for each GPU in it"},
    {"NVIDIA_VISIBLE_DEVICES", LABEL(visible_devices),
     .help = "bpslaunch starts a rank for each item"},
    {"BYTEPS_ENABLE_GDB", BOOLEAN(enable_gdb), .initial = "0",
     .help = "bpslaunch runs its children under gdb"},
    {"BYTEPS_NUMA_ON", BOOLEAN(numa_on), .initial = "auto",
     .help = "the launcher gives each rank its own cores; auto: on several NUMA nodes"},
    {"BYTEPS_MULTITHREADED_CPU", BOOLEAN(multithreaded_cpu), .initial = "1",
     .help = "0: it counts each hardware thread as a core"},
    {"BYTEPS_NUMA_DEFAULT_QUOTA", INTEGER(rank_quota, 0, BPSR_MAX_CPUS), .initial = "auto",
     .help = "cores for each local rank but the last"},
    {"BYTEPS_NUMA_ROOT_QUOTA", INTEGER(root_quota, 0, BPSR_MAX_CPUS), .initial = "auto",
     .help = "cores for the last local rank"},
    {"BYTEPS_VISIBLE_CPU_CORES", TEXT(visible_cpus),
     .help = "each local rank's CPUs, such as 1,4-5:20-25"},
    {"BYTEPS_CPU_BLACKLIST", TEXT(cpu_blacklist), .help = "CPUs that the launcher leaves free"},
    {"NUM_KEY_PER_SERVER", INTEGER(bench_keys_per_server, 1, 100000), .initial = "40",
     .help = "tensors for each server, in bpsr-bench's ps-lite mode"},
    {"LOG_DURATION", INTEGER(bench_log_rounds, 1, INT32_MAX), .initial = "10",
     .help = "rounds in each of its reports"},
    {"TOTAL_DURATION", INTEGER(bench_total_rounds, 1, INT64_MAX), .initial = "2000000000",
     .help = "its rounds in all"},

    {"DMLC_NUM_PORTS", NO_EFFECT},
    {"DMLC_LOCAL", NO_EFFECT},
    {"DMLC_USE_KUBERNETES", NO_EFFECT},
    {"DMLC_GROUP_SIZE", NO_EFFECT},
    {"DMLC_RANK", NO_EFFECT},
    {"DMLC_LOCKLESS_QUEUE", NO_EFFECT},
    {"DMLC_POLLING_IN_NANOSECOND", NO_EFFECT},
    {"DMLC_NUM_CPU_DEV", NO_EFFECT},
    {"DMLC_NUM_GPU_DEV", NO_EFFECT},
    {"PS_HEARTBEAT_INTERVAL", NO_EFFECT},
    {"PS_RESEND", NO_EFFECT},
    {"PS_RESEND_TIMEOUT", NO_EFFECT},
    {"PS_DROP_MSG", NO_EFFECT},
    {"PS_KEY_LOG", NO_EFFECT},
    {"ENABLE_PROFILING", NO_EFFECT},
    {"PROFILE_PATH", NO_EFFECT},
    {"BYTEPS_KEY_HASH_FN", NO_EFFECT},
    {"BYTEPS_BUILT_IN_HASH_COEF", NO_EFFECT},
    {"BYTEPS_ENABLE_MIXED_MODE", NO_EFFECT},
    {"BYTEPS_MIXED_MODE_BOUND", NO_EFFECT},
    {"BYTEPS_ORDERED_HOSTS", NO_EFFECT},
    {"BYTEPS_SERVER_ENABLE_SCHEDULE", NO_EFFECT},
    {"BYTEPS_SERVER_ENGINE_BLOCKING", NO_EFFECT},
    {"BYTEPS_SERVER_DEBUG", NO_EFFECT},
    {"BYTEPS_SERVER_DEBUG_KEY", NO_EFFECT},
    {"BYTEPS_OMP_THREAD_PER_GPU", NO_EFFECT},

    {"BYTEPS_THREADPOOL_SIZE", NO_EFFECT},
    {"BYTEPS_PCIE_SWITCH_SIZE", NO_EFFECT},
    {"BYTEPS_NCCL_GROUP_SIZE", NO_EFFECT},
    {"BYTEPS_NCCL_NUM_RINGS", NO_EFFECT},
    {"BYTEPS_REDUCE_ROOTS", NO_EFFECT},
    {"BYTEPS_SOCKET_PATH", NO_EFFECT},
    {"BYTEPS_ENABLE_IPC", NO_EFFECT},
    {"BYTEPS_IPC_COPY_NUM_THREADS", NO_EFFECT},
    {"BYTEPS_IPC_ENABLE_ASYNC_COPY", NO_EFFECT},
    {"BYTEPS_ZMQ_MAX_SOCKET", NO_EFFECT},
    {"BYTEPS_ZMQ_NTHREADS", NO_EFFECT},
    {"BYTEPS_RDMA_START_DEPTH", NO_EFFECT},
    {"BYTEPS_RDMA_RX_DEPTH", NO_EFFECT},
    {"BYTEPS_RDMA_MAX_CONCURR_WR", NO_EFFECT},
    {"BYTEPS_ADDRESS_POOL_SIZE", NO_EFFECT},
    {"BYTEPS_PRINT_RDMA_LOG", NO_EFFECT},
    {"BYTEPS_UCX_SHORT_THRESH", NO_EFFECT},
    {"BYTEPS_UCX_ERRH_ENABLE", NO_EFFECT},
    {"BYTEPS_UCX_RECONNECT_TMO", NO_EFFECT},
    {"BYTEPS_UCX_FORCE_REQ_ORDER", NO_EFFECT},
    {"BYTEPS_UCX_QUEUE_SENDS", NO_EFFECT},
    {"BENCHMARK_NTHREAD", NO_EFFECT},

    {"PS_HEARTBEAT_TIMEOUT", NO_EFFECT},
};

const size_t bpsr_variable_count = BPSR_COUNT(bpsr_variables);

_Static_assert(BPSR_COUNT(bpsr_variables) <= BPSR_MAX_VARIABLES, "raise BPSR_MAX_VARIABLES");

static bool spelled(const char *known, const char *name, size_t length) {
    return known != NULL && strncmp(known, name, length) == 0 && known[length] == '\0';
}

const struct bpsr_variable *bpsr_variable_find(const char *name, size_t length) {
    for (size_t i = 0; i < bpsr_variable_count; i++) {
        const struct bpsr_variable *variable = &bpsr_variables[i];
        if (spelled(variable->name, name, length) || spelled(variable->alias, name, length))
            return variable;
    }
    return NULL;
}
