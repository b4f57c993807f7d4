/* A rank that runs by itself, for the tests that harm a job at a moment of their choosing. Each
 * step has several collectives in flight, with new values, and checks every one that succeeds.
 *
 * It logs "trainer: running" after its first step, and ends with "trainer: STATUS: ERROR". It runs
 * TRAINER_STEPS steps, or until the job fails. The exit status is 0, 1 if the job failed, or 70 for
 * a wrong result. It allocates nothing, so a shortage always falls on the library. */
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "bpsr.h"

enum kind {
    SMALL_SUM,
    LARGE_SUM,
    BROADCAST,
    ALL_GATHER,
    REDUCE_SCATTER,
    KINDS,
};

enum {
    MOST_ELEMENTS = 300000
};

struct call {
    enum kind kind;
    uint32_t step, count, rank, size;
    bpsr_op *op;
    uint32_t in[MOST_ELEMENTS], out[MOST_ELEMENTS];
};

static uint32_t mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x45d9f3bU;
    return x ^ x >> 15;
}

static uint32_t value(const struct call *call, uint32_t rank, uint32_t index) {
    return mix(((call->step * KINDS + call->kind) * 64 + rank) * 1000003U + index);
}

static uint32_t sum(const struct call *call, uint32_t index) {
    uint32_t total = 0;
    for (uint32_t rank = 0; rank < call->size; rank++)
        total += value(call, rank, index);
    return total;
}

static uint32_t expected(const struct call *call, uint32_t index) {
    if (call->kind == BROADCAST)
        return value(call, call->step % call->size, index);
    if (call->kind == ALL_GATHER)
        return value(call, index / call->count, index % call->count);
    return sum(call, call->kind == REDUCE_SCATTER ? call->rank * call->count + index : index);
}

static int submit(bpsr_job *job, struct call *call) {
    static const char *const names[] = {"loss", "gradient", "buffer", "shards", "pieces"};
    const bpsr_options *options = BPSR_OPTIONS(.name = names[call->kind]);
    uint32_t most = call->kind == SMALL_SUM   ? 100
                    : call->kind == LARGE_SUM ? MOST_ELEMENTS
                                              : MOST_ELEMENTS / 2 / call->size;
    size_t count = call->count = 1 + mix((call->step + 1) * KINDS + call->kind) % most;
    uint32_t *in = call->kind == BROADCAST ? call->out : call->in, *out = call->out;
    for (uint32_t i = 0; i < count * (call->kind == REDUCE_SCATTER ? call->size : 1); i++)
        in[i] = value(call, call->rank, i);
    switch (call->kind) {
    case BROADCAST:
        return bpsr_broadcast(job, out, count, BPSR_INT32, (int)(call->step % call->size), options,
                              &call->op);
    case ALL_GATHER:
        return bpsr_all_gather(job, in, out, count, NULL, BPSR_INT32, options, &call->op);
    case REDUCE_SCATTER:
        return bpsr_reduce_scatter(job, in, out, count, NULL, BPSR_INT32, BPSR_SUM, options,
                                   &call->op);
    default:
        return bpsr_push_pull(job, in, out, count, BPSR_INT32, BPSR_SUM, options, &call->op);
    }
}

static void check(const struct call *call) {
    for (uint32_t i = 0; i < call->count * (call->kind == ALL_GATHER ? call->size : 1); i++) {
        if (call->out[i] != expected(call, i)) {
            fprintf(stderr, "trainer: WRONG: step %u, call %d, element %u\n", call->step,
                    (int)call->kind, i);
            _Exit(70);
        }
    }
}

static int run_step(bpsr_job *job, uint32_t step) {
    static struct call calls[KINDS];
    int status = 0, made = 0;
    for (; made < KINDS && status == 0; made += status == 0) {
        struct call *call = &calls[made];
        call->kind = (enum kind)made;
        call->step = step;
        call->rank = (uint32_t)bpsr_rank(job);
        call->size = (uint32_t)bpsr_size(job);
        status = submit(job, call);
    }
    for (int i = 0; i < made; i++) {
        int outcome = bpsr_wait(calls[i].op);
        if (outcome == 0)
            check(&calls[i]);
        else
            status = outcome;
    }
    return status;
}

static int conclude(int status) {
    fprintf(stderr, "trainer: %s: %s\n", bpsr_status_name(status), status != 0 ? bpsr_error() : "");
    return status != 0;
}

int main(void) {
    const char *given = getenv("TRAINER_STEPS");
    uint32_t steps = given != NULL ? (uint32_t)strtoul(given, NULL, 10) : UINT32_MAX;
    bpsr_job *job;
    int status = bpsr_init(&job, NULL);
    for (uint32_t step = 0; step < steps && status == 0; step++) {
        status = run_step(job, step);
        if (step == 0 && status == 0)
            fputs("trainer: running\n", stderr);
    }
    if (status == 0)
        return conclude(bpsr_shutdown(job));
    /* An operation's error may only follow from the job's, which shutting down gives. */
    int verdict = bpsr_shutdown(job);
    return conclude(verdict != 0 ? verdict : status);
}
