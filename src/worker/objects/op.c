#include "worker/objects/op.h"

#include <inttypes.h>
#include <sys/mman.h>

#include "base/notify.h"
#include "worker/job.h"
#include "worker/objects/process.h"
#include "worker/objects/queue.h"

/* Address space only: pages are touched as more operations are in flight at once. */
#define POOL_BYTES (BPSR_MAX_OPERATIONS * (sizeof(struct bpsr_op) + sizeof(uint32_t)))

bool bpsr_op_pool_init(struct bpsr_op_pool *pool) {
    void *memory = mmap(NULL, POOL_BYTES, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED)
        return false;
    madvise(memory, POOL_BYTES, MADV_NOHUGEPAGE);
    pool->ops = memory;
    pool->next_free = (_Atomic uint32_t *)(pool->ops + BPSR_MAX_OPERATIONS);
    return true;
}

void bpsr_op_pool_destroy(struct bpsr_op_pool *pool) {
    if (pool->ops != NULL)
        munmap(pool->ops, POOL_BYTES);
}

static uint64_t next_head(uint64_t head, uint32_t first) {
    return ((head >> 32) + 1) << 32 | first;
}

static struct bpsr_op *take(struct bpsr_op_pool *pool) {
    uint64_t head = atomic_load(&pool->free);
    while ((uint32_t)head != 0) {
        uint32_t index = (uint32_t)head - 1;
        uint32_t second = atomic_load_explicit(&pool->next_free[index], memory_order_relaxed);
        if (atomic_compare_exchange_weak(&pool->free, &head, next_head(head, second)))
            return &pool->ops[index];
    }
    for (uint32_t used = atomic_load(&pool->used); used < BPSR_MAX_OPERATIONS;) {
        if (atomic_compare_exchange_weak(&pool->used, &used, used + 1))
            return &pool->ops[used];
    }
    return NULL;
}

static void give_back(struct bpsr_op_pool *pool, struct bpsr_op *op) {
    uint32_t index = (uint32_t)(op - pool->ops);
    uint64_t head = atomic_load(&pool->free);
    do
        atomic_store_explicit(&pool->next_free[index], (uint32_t)head, memory_order_relaxed);
    while (!atomic_compare_exchange_weak(&pool->free, &head, next_head(head, index + 1)));
}

struct bpsr_op *bpsr_op_new(bpsr_job *job) {
    struct bpsr_op *op = take(&job->ops);
    if (op == NULL)
        return NULL;
    *op = (struct bpsr_op){.job = job, .references = 1};
    bpsr_list_init(&op->in_turns);
    atomic_fetch_add_explicit(&job->references, 1, memory_order_relaxed);
    return op;
}

void bpsr_op_release(struct bpsr_op *op) {
    if (atomic_fetch_sub(&op->references, 1) > 1)
        return;
    bpsr_job *job = op->job;
    free(op->fault);
    free(op->refusal);
    free(op->in_counts);
    free(op->out_counts);
    bpsr_group_destroy(op->group);
    give_back(&job->ops, op);
    bpsr_job_release(job);
}

struct bpsr_op_naming bpsr_op_naming(const struct bpsr_op *op) {
    struct bpsr_op_naming naming = {op->matching, op->peer, op->tag, op->call, ""};
    if ((op->matching == BPSR_MATCH_SEND || op->matching == BPSR_MATCH_RECEIVE) &&
        op->peer != BPSR_ANY_SOURCE)
        naming.peer = (int32_t)bpsr_job_rank_of(op->group, op->peer);
    memcpy(naming.name, op->name, sizeof naming.name);
    return naming;
}

struct bpsr_op_label bpsr_op_label(const struct bpsr_op *op) {
    struct bpsr_op_naming naming = bpsr_op_naming(op);
    return bpsr_op_naming_label(&naming);
}

struct bpsr_op_label bpsr_op_naming_label(const struct bpsr_op_naming *op) {
    struct bpsr_op_label label;
    if (op->matching == BPSR_MATCH_JOIN)
        snprintf(label.text, sizeof label.text, "the join");
    else if (op->matching != BPSR_MATCH_COLLECTIVE && op->peer == BPSR_ANY_SOURCE)
        snprintf(label.text, sizeof label.text, "a receive from any rank (tag %" PRId64 ")",
                 op->tag);
    else if (op->matching != BPSR_MATCH_COLLECTIVE)
        snprintf(label.text, sizeof label.text, "%s rank %u (tag %" PRId64 ", call %" PRIu64 ")",
                 op->matching == BPSR_MATCH_SEND ? "a send to" : "a receive from",
                 (uint32_t)op->peer, op->tag, op->call);
    else if (op->name[0] != '\0')
        snprintf(label.text, sizeof label.text, "operation \"%s\" (call %" PRIu64 ")", op->name,
                 op->call);
    else
        snprintf(label.text, sizeof label.text, "unnamed operation %" PRIu64, op->call);
    bpsr_text_tame(label.text);
    return label;
}

void bpsr_op_fail(struct bpsr_op *op, const struct bpsr_fault *fault) {
    op->status = fault->status;
    if (op->fault == NULL)
        op->fault = malloc(sizeof *op->fault);
    if (op->fault == NULL)
        return;
    *op->fault = *fault;
    bpsr_fault_reword(op->fault, "%s failed: %s", bpsr_op_label(op).text, fault->text);
}

void bpsr_op_complete(struct bpsr_op *op) {
    if (op->marker != NULL)
        bpsr_gpu_discard(op->marker);
    if (op->status == 0) {
        atomic_fetch_add_explicit(&op->job->operations, 1, memory_order_relaxed);
        atomic_fetch_add_explicit(&op->job->operation_bytes, bpsr_op_tensor_bytes(op),
                                  memory_order_relaxed);
    }
    bpsr_gate_open(&op->done);
    if (op->queue != NULL)
        bpsr_queue_deliver(op->queue, op);
    else
        bpsr_op_release(op);
}

static int refuse_null(void) {
    return bpsr_fail(bpsr_thread_fault(), BPSR_ERR_ARGUMENT,
                     "the operation is NULL; a call that was refused gives none");
}

void bpsr_op_start_clock(bpsr_op *op) {
    int64_t never = 0;
    if (op != NULL && op->wait_timeout_ms != 0)
        atomic_compare_exchange_strong(&op->waited_ns, &never, bpsr_clock_ns());
}

int bpsr_wait_for(bpsr_op *op, int timeout_ms) {
    if (op == NULL)
        return refuse_null();
    if (bpsr_job_check_process(op->job) != 0)
        return BPSR_ERR_ARGUMENT;
    if (timeout_ms != 0)
        bpsr_op_start_clock(op);
    if (!bpsr_gate_is_open(&op->done) &&
        (timeout_ms == 0 || !bpsr_gate_wait(&op->done, bpsr_deadline_ns(timeout_ms))))
        return BPSR_PENDING;
    if (op->status == 0)
        return 0;
    bpsr_timeline_wait_briefly(&op->job->journal.timeline);
    /* Receiving from anyone until nobody is left is a proper way to end. */
    if (op->status == BPSR_ERR_LEFT && op->peer != BPSR_ANY_SOURCE)
        atomic_store(&op->job->deserted, true);
    if (op->fault != NULL)
        return bpsr_fault_deliver(&op->job->settings, op->fault);
    return bpsr_fail(bpsr_thread_fault(), op->status, "out of memory while failing");
}

int bpsr_test(bpsr_op *op) {
    return bpsr_wait_for(op, 0);
}

/* A stream that waited on the GPU for the network would be stuck if a peer died, and would go on
 * with garbage if it were let go. A result that is there is there for every stream. */
int bpsr_stream_wait(bpsr_op *op, void *stream) {
    (void)stream;
    return bpsr_wait_for(op, -1);
}

int bpsr_wait(bpsr_op *op) {
    int status = bpsr_wait_for(op, -1);
    if (op != NULL && op->job->generation == bpsr_process_generation())
        bpsr_op_release(op);
    return status;
}

void *bpsr_op_user(const bpsr_op *op) {
    return op != NULL ? op->user : NULL;
}

int bpsr_op_peer(bpsr_op *op) {
    int status = bpsr_test(op);
    if (status == 0 && op->matching == BPSR_MATCH_COLLECTIVE)
        return bpsr_fail(bpsr_thread_fault(), BPSR_ERR_ARGUMENT,
                         "only a send, a receive and a join have a peer");
    if (status != 0)
        return status;
    return op->matching == BPSR_MATCH_JOIN ? op->last_to_join : op->peer;
}

int bpsr_op_late_ranks(bpsr_op *op, int *ranks, int capacity) {
    if (op == NULL)
        return refuse_null();
    if (bpsr_test(op) != BPSR_ERR_TIMEOUT || op->group_failure == NULL)
        return 0;
    int count = 0;
    for (uint32_t rank = 0; rank < bpsr_op_size(op); rank++) {
        if (!bpsr_rank_set_has(&op->group_failure->late, bpsr_job_rank_of(op->group, rank)))
            continue;
        if (ranks != NULL && count < capacity)
            ranks[count] = (int)rank;
        count++;
    }
    return count;
}
