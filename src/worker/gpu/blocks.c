#include "worker/gpu/blocks.h"

#include "worker/gpu/staging.h"

static void end(struct bpsr_passage *passage) {
    free(passage->commands);
    bpsr_passage_flow_ended(passage);
}

static void launch_ended(struct bpsr_mail *mail) {
    struct bpsr_passage *passage = BPSR_CONTAINER(mail, struct bpsr_passage, work.mail);
    struct bpsr_op *op = passage->op;
    bpsr_journal_trace(&op->calls->journal, op, "REDUCE", op->partitions_numbered++,
                       passage->launched_ns, op->context->core->now_ns);
    bpsr_passage_work_went_well(passage, passage->work.fault);
    end(passage);
}

static void turn_came(struct bpsr_errand *errand) {
    struct bpsr_passage *passage = BPSR_CONTAINER(errand, struct bpsr_passage, errand);
    if (!bpsr_passage_errand_went_well(passage, errand) || passage->work.command_count == 0) {
        end(passage);
        return;
    }
    passage->launched_ns = passage->op->context->core->now_ns;
    bpsr_gpu_start(bpsr_staging_of(passage->op)->gpu, &passage->work, launch_ended);
}

/* NCCL has a call of its own only for blocks of one size. Others are a call each, in one group. */
static bool are_even(const struct bpsr_op *op) {
    return bpsr_op_shares_blocks(op) && op->in_counts == NULL && op->out_counts == NULL &&
           op->count > 0;
}

void bpsr_blocks_launch(struct bpsr_passage *passage) {
    struct bpsr_op *op = passage->op;
    struct bpsr_gpu_command *commands = calloc(bpsr_op_size(op), 2 * sizeof *commands);
    uint32_t count = 0;
    if (commands == NULL) {
        bpsr_op_fail_for_memory(op);
        bpsr_passage_flow_ended(passage);
        return;
    }
    if (are_even(op))
        commands[count++] = (struct bpsr_gpu_command){
            op->description.rule == 0 ? BPSR_GPU_ALL_GATHER : BPSR_GPU_REDUCE_SCATTER, 0, op->in,
            op->out, op->count * bpsr_type_size(op->description.type)};
    BPSR_LIST_EACH (node, &passage->flows) {
        struct bpsr_flow *flow = BPSR_CONTAINER(node, struct bpsr_flow, in_passage);
        if (flow->transfer.route != BPSR_ROUTE_COPY)
            op->context->core->counters.nccl_bytes += flow->transfer.bytes;
        else if (!are_even(op))
            continue;
        if (!are_even(op))
            commands[count++] = bpsr_flow_command(flow, 0, flow->transfer.bytes);
        bpsr_list_remove(node);
        bpsr_flow_free(flow);
    }
    passage->commands = commands;
    passage->work = (struct bpsr_gpu_work){.kind = BPSR_GPU_RUN,
                                           .communicator = passage->clique->communicator,
                                           .commands = commands,
                                           .command_count = count,
                                           .type = op->description.type,
                                           .rule = op->description.rule};
    bpsr_clique_meet(passage, BPSR_MEET_TO_LAUNCH, turn_came);
}
