/* bpsr sums tensors across the ranks of a training job. See bpsr(7) and bpsr_init(3).
 *
 * Calls return 0 or a negative bpsr_status, and any thread may make them. After a failure,
 * bpsr_error() gives the cause as a sentence.
 *
 * Structs begin with their own size so that they can grow: start from the BPSR_..._INIT value.
 * Zero means the default, strings are copied, and a non-zero field that the library doesn't know
 * is refused. */
#ifndef BPSR_H
#define BPSR_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct bpsr_job bpsr_job;
typedef struct bpsr_op bpsr_op;
typedef struct bpsr_queue bpsr_queue;
typedef struct bpsr_group bpsr_group;

typedef enum bpsr_status {
    BPSR_OK = 0,
    BPSR_PENDING = -1,          /* Not finished yet; from a test or a timed wait. */
    BPSR_ERR_ARGUMENT = -2,     /* This call was refused. */
    BPSR_ERR_CONFIG = -3,       /* A bad setting, or nodes whose settings disagree. */
    BPSR_ERR_MISMATCH = -4,     /* The ranks' calls differ, or a peer's was refused. */
    BPSR_ERR_LEFT = -5,         /* A rank shut down without taking part. */
    BPSR_ERR_PEER = -6,         /* A node died, gave up or can't be reached. */
    BPSR_ERR_TIMEOUT = -7,      /* A node or a call never came. */
    BPSR_ERR_CANCELLED = -8,    /* This rank shut down or aborted first. */
    BPSR_ERR_RESOURCE = -9,     /* Out of memory, descriptors or ports, or past a stated limit. */
    BPSR_ERR_PROTOCOL = -10,    /* A node broke the wire protocol. */
    BPSR_ERR_UNSUPPORTED = -11, /* This build can't do what was asked. */
    BPSR_ERR_DEVICE = -12,      /* A call to CUDA or NCCL failed. */
    BPSR_ERR_REGROUP = -13      /* An elastic job's members are changing: call bpsr_regroup. */
} bpsr_status;

typedef enum bpsr_type {
    BPSR_FLOAT16 = 1,
    BPSR_BFLOAT16 = 2,
    BPSR_FLOAT32 = 3,
    BPSR_FLOAT64 = 4,
    BPSR_INT8 = 5,
    BPSR_UINT8 = 6,
    BPSR_INT16 = 7,
    BPSR_INT32 = 8,
    BPSR_INT64 = 9,
    BPSR_BOOL = 10
} bpsr_type;

typedef enum bpsr_rule {
    BPSR_SUM = 1,
    BPSR_AVG = 2,
    BPSR_MIN = 3,
    BPSR_MAX = 4,
    BPSR_PROD = 5,
    BPSR_BAND = 6,
    BPSR_BOR = 7,
    BPSR_BXOR = 8
} bpsr_rule;

typedef enum bpsr_memory {
    BPSR_MEMORY_HOST = 0,
    BPSR_MEMORY_CUDA = 1
} bpsr_memory;

/* ---- Errors and names ---- */

/* This thread's last failure. Valid until the thread's next failing call. */
const char *bpsr_error(void);

/* Static text, such as "BPSR_ERR_PEER", "float32" and "sum"; NULL for an unknown value. */
const char *bpsr_status_name(int status);
const char *bpsr_type_name(bpsr_type type);
const char *bpsr_rule_name(bpsr_rule rule);

/* Bytes in one element; 0 for an unknown type. */
size_t bpsr_type_size(bpsr_type type);

/* The library's version, such as "0.1.0". */
const char *bpsr_version(void);

/* 1 if this build has feature ("cuda", "nccl" or "rdma"), else 0. The machine may lack it. */
int bpsr_built_with(const char *feature);

typedef struct bpsr_compression_info {
    size_t struct_size;
    const char *method; /* Such as "topk" or "none"; static text. */
    int32_t feedback;   /* 1 if each name keeps a residual. */
    int32_t unscaled;   /* 1 if results are bare signs. */
} bpsr_compression_info;

#define BPSR_COMPRESSION_INFO_INIT                                                                 \
    { sizeof(bpsr_compression_info), NULL, 0, 0 }

/* Checks text as a push-pull would check its compression, with no job. */
int bpsr_describe_compression(const char *text, bpsr_compression_info *info);

/* ---- Joining and leaving ---- */

typedef struct bpsr_config {
    size_t struct_size;
    int32_t rank;        /* Read only when size is set. */
    int32_t size;        /* 0: rank and size come from the environment or the scheduler. */
    const char *address; /* The scheduler's "host:port"; rank 0 serves it there. */
    const char *token;   /* The job's shared secret. */
    /* "NAME=value" for any variable of bpsr-env(7), ending with NULL. They beat the environment. */
    const char *const *settings;
    int32_t external_scheduler; /* Non-zero: a bpsr-sched is at address, so rank 0 only dials. */
    int32_t ignore_environment; /* Non-zero: read no environment variable. */
} bpsr_config;

#define BPSR_CONFIG_INIT                                                                           \
    { sizeof(bpsr_config), 0, 0, NULL, NULL, NULL, 0, 0 }

/* Joins the job and waits until it has assembled. config may be NULL. On failure *job is NULL. */
int bpsr_init(bpsr_job **job, const bpsr_config *config);

/* The same in two steps. bpsr_init_wait gives BPSR_PENDING after timeout_ms (negative: no limit).
 * Once bpsr_init_start has succeeded the job needs bpsr_shutdown, which also cancels the join. */
int bpsr_init_start(bpsr_job **job, const bpsr_config *config);
int bpsr_init_wait(bpsr_job *job, int timeout_ms);

/* Leaves the job and frees it. Unfinished operations fail with BPSR_ERR_CANCELLED; their handles
 * stay valid until bpsr_wait. A rank that hosts a server or the scheduler returns once the other
 * ranks have left, as does one whose weights a bpsr-server may lose, and a relay once those of its
 * machine have. Returns the job's failure, if it had one. No other thread may still be using job.
 * NULL is ignored. */
int bpsr_shutdown(bpsr_job *job);

/* Fails the whole job, or its join, on every node, giving reason (may be NULL). Doesn't wait. */
int bpsr_abort(bpsr_job *job, const char *reason);

/* Each gives a negative status until the job has assembled. */
int bpsr_rank(const bpsr_job *job);
int bpsr_size(const bpsr_job *job);
int bpsr_local_rank(const bpsr_job *job);
int bpsr_local_size(const bpsr_job *job);

typedef struct bpsr_info {
    size_t struct_size;
    int32_t machines;         /* Worker machines. */
    int32_t servers;          /* bpsr-server processes. */
    int32_t embedded_servers; /* Worker machines that sum a share too. */
    int32_t reactors;         /* In this process. */
    const char *io;           /* "uring" or "libevent"; static text. */
    uint64_t operations;      /* That this rank has finished without error. */
    uint64_t operation_bytes; /* The sizes of their tensors. */
    int32_t asynchronous;     /* BYTEPS_ENABLE_ASYNC, on which all nodes agree. */
    uint32_t epoch;           /* Grows whenever the servers or their shares change. */
    int64_t machine;          /* This rank's, from 0. */
} bpsr_info;

#define BPSR_INFO_INIT                                                                             \
    { sizeof(bpsr_info), 0, 0, 0, 0, NULL, 0, 0, 0, 0, 0 }

int bpsr_get_info(const bpsr_job *job, bpsr_info *info);

#define BPSR_SETTING_BYTES 1024

/* A variable of bpsr-env(7) in one form, however it was spelt: as job has it or, for NULL, as the
 * environment now has it. */
int bpsr_get_setting(const bpsr_job *job, const char *name, char text[BPSR_SETTING_BYTES]);

/* Removes the oldest sample of this rank's speed, each of which covers 10 s or more. BPSR_PENDING
 * if there is none. */
int bpsr_take_speed(bpsr_job *job, int64_t *unix_ms, uint64_t *bytes_per_second);

/* ---- Joining through a store, MPI or the like: see bpsr_rendezvous_create(3) ---- */

typedef struct bpsr_rendezvous bpsr_rendezvous;

/* The size of an introduction, and of an invitation. */
#define BPSR_RENDEZVOUS_BYTES 1024

typedef struct bpsr_rendezvous_options {
    size_t struct_size;
    const char *store_host; /* The host, if any, through which this rank reaches the others. */
    uint32_t timeout_ms;    /* For the whole join, from now. 0: BPSR_JOIN_TIMEOUT. */
    int32_t is_subset;      /* Non-zero: the job has only some of the launcher's ranks. */
} bpsr_rendezvous_options;

#define BPSR_RENDEZVOUS_OPTIONS_INIT                                                               \
    { sizeof(bpsr_rendezvous_options), NULL, 0, 0 }

/* config gives the rank and the size, and options may be NULL. The caller takes the introduction
 * to rank 0. */
int bpsr_rendezvous_create(bpsr_rendezvous **rendezvous, const bpsr_config *config,
                           const bpsr_rendezvous_options *options, void *introduction);

/* These take the place of bpsr_init_start: the first on rank 0, and the second on the others.
 * introductions and invitations have one for each rank, back to back. The caller takes each rank
 * its invitation, after a failure too. */
int bpsr_rendezvous_host(bpsr_rendezvous *rendezvous, bpsr_job **job, const void *introductions,
                         void *invitations);
int bpsr_rendezvous_join(bpsr_rendezvous *rendezvous, bpsr_job **job, const void *invitation);

/* The job doesn't need it. NULL is ignored. */
void bpsr_rendezvous_destroy(bpsr_rendezvous *rendezvous);

/* ---- Elastic jobs: see bpsr-elastic(7) ---- */

#define BPSR_NO_STEP (-1)

/* Moves this rank to the job's next generation, and waits until that has assembled. step is the
 * last whose result it has saved, or BPSR_NO_STEP. *job is shut down and replaced by a new handle,
 * so no other thread may be using it. After a failure too, *job needs bpsr_shutdown. */
int bpsr_regroup(bpsr_job **job, int64_t step);

/* The same in steps: this, bpsr_shutdown(job), and bpsr_init_wait(*next). If that gives
 * BPSR_ERR_REGROUP, start again from *next. */
int bpsr_regroup_start(bpsr_job *job, int64_t step, bpsr_job **next);

/* Every rank calls it between two steps, and it waits for them. If workers are waiting to join, it
 * gives BPSR_ERR_REGROUP on every rank. */
int bpsr_admit(bpsr_job *job);

/* As bpsr_abort, but an elastic job goes on without this rank. */
int bpsr_drop_out(bpsr_job *job, const char *reason);

typedef struct bpsr_generation {
    size_t struct_size;
    int64_t step;      /* The latest that a rank gave to bpsr_regroup, or BPSR_NO_STEP. */
    int32_t number;    /* From 1; 0 if the job isn't elastic. */
    int32_t holder;    /* The lowest rank that gave that step. */
    int32_t behind;    /* How many ranks need the holder's state. */
    int32_t newcomers; /* Workers that are waiting to join. Only this one differs between ranks. */
} bpsr_generation;

#define BPSR_GENERATION_INIT                                                                       \
    { sizeof(bpsr_generation), 0, 0, 0, 0, 0 }

int bpsr_get_generation(const bpsr_job *job, bpsr_generation *generation);

/* ---- Groups ---- */

/* A subset of the job's ranks, numbered from 0 in the order given. Only its members make it, each
 * with the same ranks and name, and the call doesn't wait for them. name (may be NULL) tells apart
 * groups of the same ranks. Within a group, roots, peers and counts go by its own numbers. */
int bpsr_group_create(bpsr_job *job, const int *ranks, int count, const char *name,
                      bpsr_group **group);
int bpsr_group_rank(const bpsr_group *group);
int bpsr_group_size(const bpsr_group *group);

/* Operations in flight run on, and then its gradients' state is freed. NULL is ignored. */
void bpsr_group_destroy(bpsr_group *group);

/* Fails the calls of group (NULL: those with no group) on all its members, now and later, as a
 * timeout does. Other groups go on. reason may be NULL. Doesn't wait. */
int bpsr_group_abort(bpsr_job *job, bpsr_group *group, const char *reason);

/* ---- Operations ---- */

typedef struct bpsr_options {
    size_t struct_size;
    const char *name;    /* Match by name and its call count. NULL or "": by call order. */
    int32_t priority;    /* The larger goes first. Ranks need not agree. */
    int32_t gradient;    /* Non-zero: the tensor is a gradient. */
    bpsr_group *group;   /* NULL: all ranks. */
    void *user;          /* Given back by bpsr_op_user. */
    bpsr_queue *queue;   /* Gets the handle, once the operation has finished. */
    uint64_t layout;     /* The caller's tag for its element order; ranks must agree. */
    uint32_t timeout_ms; /* How late a peer may be before the group fails. 0: BPSR_OP_TIMEOUT. */
    int32_t memory;      /* A bpsr_memory, for both buffers; ranks must agree. */
    void *stream;        /* For BPSR_MEMORY_CUDA: the stream whose work comes first. */

    /* For a sum or an average of floats; see bpsr-compression(7). Ranks must agree. */
    const char *compression; /* Such as "topk:0.01" or "none". NULL: a gradient's default. */
    float momentum;          /* Nesterov's, applied before compression, in the optimizer's place. */
    float learning_rate;     /* This step's, for error feedback to follow. 0: unchanged. */
    float loss_scale;        /* By which this step's gradients are multiplied. 0: unchanged. */

    /* For bpsr_update_weights: how many calls this rank may be ahead. 0: BPSR_STALENESS.
     * UINT32_MAX: this call neither waits nor counts. */
    uint32_t staleness;

    /* Non-zero: the job forgets name once its calls, which run one at a time, have ended. For
     * collectives whose names are made afresh. Ranks must agree. */
    int32_t transient;
    /* Non-zero: a send's or a receive's timeout runs from the first wait for it. */
    int32_t timeout_from_wait;
    /* For a caller whose own checks have failed: the call is refused for this reason, whatever its
     * buffers, and counts as any refused call does. */
    const char *refusal;
    /* Non-zero: the caller waits for it next, so no reactor need look after a collective within
     * one machine. A timed wait then runs it too, and may overrun. Ranks need not agree. */
    int64_t blocking;
} bpsr_options;

#define BPSR_OPTIONS_INIT                                                                          \
    {                                                                                              \
        sizeof(bpsr_options), NULL, 0, 0, NULL, NULL, NULL, 0, 0, 0, NULL, NULL, 0, 0, 0, 0, 0, 0, \
            NULL, 0                                                                                \
    }

#ifndef __cplusplus
/* Pointers to temporaries: BPSR_OPTIONS(.name = "fc1.weight", .priority = 3). */
#define BPSR_OPTIONS(...) (&(bpsr_options){.struct_size = sizeof(bpsr_options), __VA_ARGS__})
#define BPSR_CONFIG(...) (&(bpsr_config){.struct_size = sizeof(bpsr_config), __VA_ARGS__})
#endif

/* Each starts an operation and returns at once. On 0 the buffers are bpsr's until the operation
 * finishes, and its handle needs one bpsr_wait. The handle goes to *op or, if op is NULL, to the
 * queue in options. options may be NULL. A refused call sets *op to NULL and lends nothing, but it
 * still counts: its peers' matching calls fail.
 *
 * Calls that share memory run in the order in which they were made, unless both only read it. */

/* out = rule over every rank's in. in may equal out, but must not otherwise overlap it. */
int bpsr_push_pull(bpsr_job *job, const void *in, void *out, size_t count, bpsr_type type,
                   bpsr_rule rule, const bpsr_options *options, bpsr_op **op);
int bpsr_broadcast(bpsr_job *job, void *buffer, size_t count, bpsr_type type, int root,
                   const bpsr_options *options, bpsr_op **op);
int bpsr_barrier(bpsr_job *job, const bpsr_options *options, bpsr_op **op);

/* As bpsr_push_pull, but only root has an out. */
int bpsr_reduce(bpsr_job *job, const void *in, void *out, size_t count, bpsr_type type,
                bpsr_rule rule, int root, const bpsr_options *options, bpsr_op **op);

/* In the next four, one buffer is this rank's block of count elements, and the other holds every
 * rank's block, back to back. counts gives each block's size, or is NULL if all are count; it is
 * copied. The one block may be its own place among all. Only root reads its buffer of all blocks,
 * and counts, in a gather or a scatter. */
int bpsr_all_gather(bpsr_job *job, const void *in, void *out, size_t count, const size_t *counts,
                    bpsr_type type, const bpsr_options *options, bpsr_op **op);
int bpsr_reduce_scatter(bpsr_job *job, const void *in, void *out, size_t count,
                        const size_t *counts, bpsr_type type, bpsr_rule rule,
                        const bpsr_options *options, bpsr_op **op);
int bpsr_gather(bpsr_job *job, const void *in, void *out, size_t count, const size_t *counts,
                bpsr_type type, int root, const bpsr_options *options, bpsr_op **op);
int bpsr_scatter(bpsr_job *job, const void *in, void *out, size_t count, const size_t *counts,
                 bpsr_type type, int root, const bpsr_options *options, bpsr_op **op);

/* in holds a block for each rank and out one from each. Where in_counts or out_counts is NULL,
 * those blocks have count elements. */
int bpsr_all_to_all(bpsr_job *job, const void *in, void *out, size_t count, const size_t *in_counts,
                    const size_t *out_counts, bpsr_type type, const bpsr_options *options,
                    bpsr_op **op);

#define BPSR_ANY_SOURCE (-1)

/* Matched by group, source, destination, tag, name and call count. A send waits for its receiver.
 */
int bpsr_send(bpsr_job *job, const void *in, size_t count, bpsr_type type, int destination,
              int64_t tag, const bpsr_options *options, bpsr_op **op);
int bpsr_receive(bpsr_job *job, void *out, size_t count, bpsr_type type, int source, int64_t tag,
                 const bpsr_options *options, bpsr_op **op);

/* This rank is out of data: the others' push-pulls go on without it, and averages count it as
 * zeros. Finishes when all ranks have joined, after which every call count starts again. */
int bpsr_join(bpsr_job *job, const bpsr_options *options, bpsr_op **op);

/* Asynchronous training, on named floating-point tensors in host memory. In the first, which every
 * rank calls, the servers and the other ranks take rank 0's weights. The second waits for no rank:
 * the servers add delta to theirs, and weights gets the result. delta may equal weights. */
int bpsr_share_weights(bpsr_job *job, void *weights, size_t count, bpsr_type type,
                       const bpsr_options *options, bpsr_op **op);
int bpsr_update_weights(bpsr_job *job, const void *delta, void *weights, size_t count,
                        bpsr_type type, const bpsr_options *options, bpsr_op **op);

/* What the job keeps for a compressed gradient: residuals, momentum and its place in the random
 * draws. Each call takes its turn among the push-pulls of the name and group in options, and waits
 * for no other rank. Once the first has succeeded, *state is the caller's to free(), or is NULL
 * with *bytes 0 if there is none. The second replaces the state, and with 0 bytes frees it. */
int bpsr_get_compression_state(bpsr_job *job, void **state, size_t *bytes,
                               const bpsr_options *options, bpsr_op **op);
int bpsr_set_compression_state(bpsr_job *job, const void *state, size_t bytes,
                               const bpsr_options *options, bpsr_op **op);
int bpsr_free_compression_state(bpsr_job *job, const bpsr_options *options, bpsr_op **op);

/* Waits, releases op and returns its status. After an error the output is undefined. */
int bpsr_wait(bpsr_op *op);

/* op's status, or BPSR_PENDING. Neither releases op. A negative timeout_ms is no limit. */
int bpsr_test(bpsr_op *op);
int bpsr_wait_for(bpsr_op *op, int timeout_ms);

/* op's status. After 0, work that is then put in the CUDA stream follows the result. May block the
 * host until op has finished. Doesn't release op. */
int bpsr_stream_wait(bpsr_op *op, void *stream);

void *bpsr_op_user(const bpsr_op *op);

/* Once op has succeeded: a receive's source, a send's destination, or the last rank to join. */
int bpsr_op_peer(bpsr_op *op);

/* Once op has failed with BPSR_ERR_TIMEOUT: stores up to capacity of the ranks that its group
 * lacked, by the group's numbers, and gives how many there are. Otherwise, or if they are unknown,
 * 0. */
int bpsr_op_late_ranks(bpsr_op *op, int *ranks, int capacity);

/* Starts the timeout of an operation with timeout_from_wait, as a wait would. For that, such a call
 * may have both op and a queue: its handle then needs one bpsr_wait, after it has been reaped. */
void bpsr_op_start_clock(bpsr_op *op);

/* ---- Completion queues ---- */

int bpsr_queue_create(bpsr_queue **queue);

/* A descriptor that polls readable when there may be something to reap. Don't read or close it. */
int bpsr_queue_fd(const bpsr_queue *queue);

/* Stores up to capacity finished operations and returns how many, waiting up to timeout_ms for the
 * first (negative: no limit). Call bpsr_wait on each, for its status and to release it. */
int bpsr_queue_reap(bpsr_queue *queue, bpsr_op **ops, int capacity, int timeout_ms);

/* Operations that have not been reaped run on, and are then released. NULL is ignored. */
void bpsr_queue_destroy(bpsr_queue *queue);

#ifdef __cplusplus
}
#endif

#endif
