#include "worker/objects/op.h"

#include <inttypes.h>
#include <sys/mman.h>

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

struct bpsr_op *bpsr_op_new(struct bpsr_op_pool *pool) {
    struct bpsr_op *op = take(pool);
    if (op == NULL)
        return NULL;
    uint32_t next = (uint32_t)atomic_load_explicit(&pool->free, memory_order_relaxed);
    if (next != 0)
        bpsr_prefetch(&pool->ops[next - 1], sizeof *op);
    *op = (struct bpsr_op){.references = 1, .holds = 1};
    bpsr_list_init(&op->in_state);
    bpsr_list_init(&op->in_line);
    bpsr_list_init(&op->partitions);
    bpsr_list_init(&op->deferred);
    return op;
}

void bpsr_op_free(struct bpsr_op_pool *pool, struct bpsr_op *op) {
    free(op->fault);
    free(op->refusal);
    free(op->in_counts);
    free(op->out_counts);
    free(op->own_locale);
    bpsr_group_destroy(op->group);
    give_back(pool, op);
}

void bpsr_op_name(const struct bpsr_op *op, struct bpsr_op_naming *naming) {
    naming->matching = op->matching;
    naming->peer = op->peer;
    naming->tag = op->tag;
    naming->call = op->call;
    memcpy(naming->name, op->name, sizeof naming->name);
    if ((op->matching == BPSR_MATCH_SEND || op->matching == BPSR_MATCH_RECEIVE) &&
        op->peer != BPSR_ANY_SOURCE)
        naming->peer = (int32_t)bpsr_job_rank_of(op->group, op->peer);
}

struct bpsr_op_label bpsr_op_label(const struct bpsr_op *op) {
    struct bpsr_op_naming naming;
    bpsr_op_name(op, &naming);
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

void bpsr_op_fail(struct bpsr_op *op, const struct bpsr_fault *cause) {
    op->status = cause->status;
    if (op->fault == NULL)
        op->fault = malloc(sizeof *op->fault);
    if (op->fault == NULL)
        return;
    *op->fault = *cause;
    bpsr_fault_reword(op->fault, "%s failed: %s", bpsr_op_label(op).text, cause->text);
}

void bpsr_op_start_clock(bpsr_op *op) {
    int64_t never = 0;
    if (op != NULL && op->wait_timeout_ms != 0)
        atomic_compare_exchange_strong(&op->waited_ns, &never, bpsr_clock_ns());
}
