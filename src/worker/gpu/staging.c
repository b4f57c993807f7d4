#include "worker/gpu/staging.h"

#include "cuda/trainer.h"
#include "worker/gpu/blocks.h"

/* ---- On callers' threads ---- */

static int open_gpu(struct bpsr_staging *staging, const void *memory, struct bpsr_fault *fault) {
    struct bpsr_gpu *none = NULL, *fresh;
    if (bpsr_gpu_open(&fresh, memory, &staging->owner, fault) != 0)
        return fault->status;
    if (!atomic_compare_exchange_strong(&staging->gpu, &none, fresh))
        bpsr_gpu_close(fresh, true);
    return 0;
}

int bpsr_staging_mark(struct bpsr_op *op, const void *const buffers[2], const uint64_t bytes[2],
                      size_t alignment, void *stream, struct bpsr_fault *fault) {
    struct bpsr_staging *staging = bpsr_staging_of(op);
    if (bytes[0] == 0 && bytes[1] == 0)
        return 0;
    if (staging->gpu == NULL && open_gpu(staging, buffers[bytes[0] == 0], fault) != 0)
        return fault->status;
    for (int i = 0; i < 2; i++) {
        if (bytes[i] > 0 &&
            bpsr_gpu_check(staging->gpu, buffers[i], bytes[i], alignment, fault) != 0)
            return fault->status;
    }
    return bpsr_gpu_mark(staging->gpu, stream, &op->marker, fault);
}

void bpsr_staging_close(struct bpsr_staging *staging, bool in_good_order) {
    bpsr_gpu_close(staging->gpu, in_good_order);
    bpsr_cliques_destroy(&staging->cliques);
}

/* ---- Ending ---- */

static struct bpsr_passage *passage_at(struct bpsr_list *node) {
    return BPSR_CONTAINER(node, struct bpsr_passage, in_staging);
}

static void release_nccl(struct bpsr_passage *passage) {
    if (passage->has_reserved)
        bpsr_nccl_release();
    passage->has_reserved = false;
}

static void end(struct bpsr_passage *passage) {
    struct bpsr_op *op = passage->op;
    release_nccl(passage);
    BPSR_LIST_EACH (node, &passage->flows) {
        bpsr_flow_free(BPSR_CONTAINER(node, struct bpsr_flow, in_passage));
    }
    bpsr_list_remove(&passage->in_staging);
    op->passage = NULL;
    bpsr_pool_put(&op->context->core->pool, passage, sizeof *passage);
    bpsr_op_let_go(op);
}

static void confirmed(struct bpsr_errand *errand) {
    struct bpsr_passage *passage = BPSR_CONTAINER(errand, struct bpsr_passage, errand);
    bpsr_passage_errand_went_well(passage, errand);
    end(passage);
}

void bpsr_passage_flow_ended(struct bpsr_passage *passage) {
    if (--passage->flows_left > 0)
        return;
    if (passage->needs_nccl && passage->op->status == 0)
        bpsr_clique_meet(passage, BPSR_MEET_TO_CONFIRM, confirmed);
    else
        end(passage);
}

/* Only the job's failure makes every rank abort its communicator. */
static void fail_job_if_in_nccl(const struct bpsr_passage *passage, int status, const char *cause) {
    struct bpsr_op *op = passage->op;
    struct bpsr_fault fault;
    if (!passage->needs_nccl || op->context->fault.status != 0)
        return;
    bpsr_fail(&fault, status, "%s was cut short in NCCL: %s", bpsr_op_label(op).text, cause);
    bpsr_member_report(op->context->member, BPSR_NO_NODE, &fault);
}

bool bpsr_passage_errand_went_well(struct bpsr_passage *passage, const struct bpsr_errand *errand) {
    if (errand->status != 0)
        fail_job_if_in_nccl(passage, errand->status,
                            passage->op->group_failure != NULL
                                ? passage->op->group_failure->fault.text
                                : "a rank shut down without waiting for it");
    return errand->status == 0;
}

bool bpsr_passage_work_went_well(struct bpsr_passage *passage, const struct bpsr_fault *fault) {
    struct bpsr_op *op = passage->op;
    const struct bpsr_fault *verdict = &op->context->fault;
    if (fault == NULL)
        return true;
    bool follows_verdict = fault->status == BPSR_ERR_CANCELLED && verdict->status != 0;
    struct bpsr_fault cause = follows_verdict ? *verdict : *fault;
    if (follows_verdict)
        bpsr_fault_reword(&cause, "%s (so %s)", verdict->text, fault->text);
    else if (fault->status == BPSR_ERR_CANCELLED)
        bpsr_fail(&cause, fault->status, "this rank shut down, so %s", fault->text);
    if (op->status != BPSR_ERR_LEFT)
        bpsr_op_fail(op, &cause);
    return false;
}

static void give_up(struct bpsr_device_way *way) {
    struct bpsr_staging *staging = BPSR_CONTAINER(way, struct bpsr_staging, way);
    const struct bpsr_context *context = staging->context;
    BPSR_LIST_EACH (node, &staging->passages) {
        fail_job_if_in_nccl(passage_at(node), BPSR_ERR_CANCELLED,
                            "it shut down without waiting for it");
    }
    if (staging->gpu != NULL)
        bpsr_gpu_abandon(staging->gpu, context->fault.status == 0 && !context->member->reported);
}

/* ---- Beginning ---- */

void bpsr_passage_begin(struct bpsr_passage *passage, const struct bpsr_clique *clique) {
    const struct bpsr_op *op = passage->op;
    if (op->status != 0) {
        end(passage);
        return;
    }
    passage->clique = clique;
    passage->needs_nccl = clique != NULL;
    passage->flows_left = 1;
    if (clique == NULL) {
        release_nccl(passage);
    } else if (bpsr_op_locale(op)->is_whole &&
               (bpsr_op_shares_blocks(op) || bpsr_op_pairs_blocks(op))) {
        passage->flows_left++;
        bpsr_blocks_launch(passage);
    }
    for (struct bpsr_list *node;
         op->status == 0 && (node = bpsr_list_pop(&passage->flows)) != NULL;) {
        passage->flows_left++;
        bpsr_flow_start(BPSR_CONTAINER(node, struct bpsr_flow, in_passage));
    }
    bpsr_passage_flow_ended(passage);
}

static bool take_transfer(struct bpsr_op *op, const struct bpsr_transfer *transfer) {
    return bpsr_flow_add(op->passage, transfer);
}

static void home_answered(struct bpsr_errand *errand) {
    struct bpsr_passage *passage = BPSR_CONTAINER(errand, struct bpsr_passage, errand);
    if (passage->op->status == 0 && !bpsr_op_each_transfer(passage->op, take_transfer))
        bpsr_op_fail_for_memory(passage->op);
    if (passage->op->status != 0)
        end(passage);
    else
        bpsr_clique_decide(passage);
}

/* The home is the one that a host tensor would have, so that it can tell if the ranks differ. */
static void go_home(struct bpsr_passage *passage) {
    struct bpsr_transfer home;
    /* The wait for the caller's stream is no part of the timeout. */
    passage->op->begun_ns = passage->op->context->core->now_ns;
    bpsr_op_find_home(passage->op, &home);
    passage->partner = home.partner;
    bpsr_errand_prepare(&passage->errand, passage->op, home_answered);
    bpsr_errand_add(&passage->errand, home);
    bpsr_errand_start(&passage->errand);
}

static void stream_is_ready(struct bpsr_mail *mail) {
    struct bpsr_passage *passage = BPSR_CONTAINER(mail, struct bpsr_passage, work.mail);
    passage->awaits_stream = false;
    if (bpsr_passage_work_went_well(passage, passage->work.fault) && passage->op->status == 0)
        go_home(passage);
    else
        end(passage);
}

static void run(struct bpsr_op *op) {
    struct bpsr_staging *staging = bpsr_staging_of(op);
    struct bpsr_passage *passage = bpsr_pool_get(&op->context->core->pool, sizeof *passage);
    if (passage == NULL) {
        bpsr_op_fail_for_memory(op);
        bpsr_op_let_go(op);
        return;
    }
    *passage = (struct bpsr_passage){.op = op,
                                     .number = staging->passages_made++,
                                     .work = {.kind = BPSR_GPU_AWAIT, .marker = op->marker}};
    op->passage = passage;
    bpsr_list_init(&passage->flows);
    bpsr_list_append(&staging->passages, &passage->in_staging);
    if (op->marker == NULL) {
        go_home(passage);
        return;
    }
    passage->awaits_stream = true;
    bpsr_gpu_start(staging->gpu, &passage->work, stream_is_ready);
}

static void discard_marker(struct bpsr_op *heir) {
    bpsr_gpu_discard(heir->marker);
}

/* The wait can't be called off, so an operation of the engine's own inherits it. */
static bool withdraw(struct bpsr_op *op) {
    struct bpsr_passage *passage = op->passage;
    struct bpsr_op *heir;
    if (!passage->awaits_stream || (heir = bpsr_calls_new_own(op->calls, discard_marker)) == NULL)
        return false;
    heir->state = BPSR_OP_FAILING;
    heir->status = BPSR_ERR_CANCELLED;
    heir->marker = op->marker;
    passage->op = heir;
    op->marker = NULL;
    op->passage = NULL;
    return true;
}

void bpsr_staging_init(struct bpsr_staging *staging, const struct bpsr_context *context,
                       struct bpsr_gpu_owner owner) {
    staging->way = (struct bpsr_device_way){run, withdraw, give_up};
    staging->context = context;
    staging->owner = owner;
    bpsr_list_init(&staging->passages);
    bpsr_lender_init(&staging->lender);
    bpsr_cliques_init(&staging->cliques);
}
