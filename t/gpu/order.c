/* Scenarios on what comes before what: streams, priorities, threads and joins. */
#include <pthread.h>

#include "base/util.h"
#include "trial.h"

enum {
    TENSORS = 18
};

static const char *name_of(int number, char name[16]) {
    snprintf(name, 16, "tensor %d", number);
    return name;
}

/* Each rank has its own order and priorities. An input is wrong until its stream, which is busy
 * with other copies, gets round to it; and another stream reads the result. With the argument
 * "unpinned", nothing may pass through the host. */
void try_load(struct trial *trial) {
    CUstream streams[] = {trial->stream, stream_new(trial), stream_new(trial), NULL};
    CUstream reader = stream_new(trial);
    struct tensor ballast[BPSR_COUNT(streams)], tensors[TENSORS], sources[TENSORS];
    bpsr_op *ops[TENSORS];
    int order[TENSORS] = {0};
    uint64_t shared = 5;
    for (size_t i = 0; i < BPSR_COUNT(streams); i++)
        ballast[i] = tensor_new(trial, 16 * trial->scale);
    for (int i = 0; i < TENSORS; i++) {
        size_t count =
            1 + next_random(&shared) % (i % 3 == 0 ? 8 * trial->scale : trial->scale / 4);
        int place = (int)(next_random(&trial->random) % (uint64_t)(i + 1));
        order[i] = order[place];
        order[place] = i;
        tensors[i] = addend_new(trial, 1000, count, reader);
        sources[i] = addend_new(trial, (uint64_t)i, count, reader);
    }
    CUDA(cuStreamSynchronize, reader);
    size_t pinned_before = trial->doubles.pinned_bytes != NULL ? trial->doubles.pinned_bytes() : 0;

    for (int place = 0; place < TENSORS; place++) {
        int i = order[place];
        size_t s = next_random(&trial->random) % BPSR_COUNT(streams);
        char name[16];
        tensor_upload(trial, ballast[s], streams[s]);
        CUDA(cuMemcpyDtoDAsync, bpsr_device_address(tensors[i].gpu),
             bpsr_device_address(sources[i].gpu), tensors[i].bytes, streams[s]);
        ops[i] = start_sum(trial, tensors[i],
                           ON_GPU(.stream = streams[s], .name = name_of(i, name),
                                  .priority = (int32_t)(next_random(&trial->random) % 100)));
    }
    REQUIRE_OK(bpsr_wait_for(ops[0], PATIENCE_MS));
    const char *bound =
        strcmp(trial->argument, "unpinned") == 0 ? "0" : getenv("BPSR_PINNED_BYTES");
    if (trial->doubles.pinned_bytes != NULL && bound != NULL)
        REQUIRE(trial->doubles.pinned_bytes() <= pinned_before + strtoul(bound, NULL, 10));
    for (int i = 0; i < TENSORS; i++) {
        REQUIRE_OK(bpsr_stream_wait(ops[i], reader));
        addend_check(trial, tensors[i], (uint64_t)i, ~0u, reader);
        REQUIRE_OK(bpsr_wait(ops[i]));
        tensor_free(trial, sources[i]);
    }
    for (size_t i = 0; i < BPSR_COUNT(streams); i++)
        tensor_free(trial, ballast[i]);
    CUDA(cuStreamDestroy, streams[1]);
    CUDA(cuStreamDestroy, streams[2]);
    CUDA(cuStreamDestroy, reader);
}

/* A call returns though its stream stands still, and that stream runs on though the peers are late.
 */
void try_held(struct trial *trial) {
    sum_once(trial, 1, 100);
    struct tensor tensor = addend_new(trial, 2, trial->scale, trial->stream);
    bpsr_op *op = NULL;
    if (trial->rank == 0) {
        struct hold *hold = hold_stream(trial, trial->stream);
        op = start_sum(trial, tensor, ON_GPU(.stream = trial->stream));
        REQUIRE(bpsr_wait_for(op, 30) == BPSR_PENDING);
        hold_release(hold);
        CUDA(cuStreamSynchronize, trial->stream);
    }
    meet(trial);
    if (trial->rank != 0)
        op = start_sum(trial, tensor, ON_GPU(.stream = trial->stream));
    REQUIRE_OK(finish(op));
    addend_check(trial, tensor, 2, ~0u, trial->stream);
}

/* More streams stand still than the library has lines to watch them, and another's tensor passes.
 */
void try_overtaking(struct trial *trial) {
    enum {
        HELD = 3
    };
    CUstream streams[HELD];
    struct hold *holds[HELD];
    struct tensor tensors[HELD];
    bpsr_op *ops[HELD];
    for (int i = 0; i < HELD; i++) {
        char name[16];
        streams[i] = stream_new(trial);
        holds[i] = hold_stream(trial, streams[i]);
        tensors[i] = addend_new(trial, (uint64_t)i, trial->scale, streams[i]);
        ops[i] =
            start_sum(trial, tensors[i], ON_GPU(.stream = streams[i], .name = name_of(i, name)));
    }
    sum_once(trial, 9, trial->scale);
    for (int i = HELD - 1; i >= 0; i--) {
        REQUIRE(bpsr_test(ops[i]) == BPSR_PENDING);
        hold_release(holds[i]);
        REQUIRE_OK(finish(ops[i]));
        addend_check(trial, tensors[i], (uint64_t)i, ~0u, trial->stream);
        CUDA(cuStreamDestroy, streams[i]);
    }
}

/* The first call's stream stands still, and the second, whose stream is free, needs its result. */
void try_chain(struct trial *trial) {
    CUstream held = stream_new(trial);
    struct tensor addend = addend_new(trial, 1, trial->scale, trial->stream);
    struct tensor sum = addend_new(trial, 2, trial->scale, trial->stream);
    struct tensor greatest = tensor_new(trial, sum.bytes);
    CUDA(cuStreamSynchronize, trial->stream);
    struct hold *hold = hold_stream(trial, held);
    bpsr_op *first, *second;
    REQUIRE_OK(bpsr_push_pull(trial->job, addend.gpu, sum.gpu, trial->scale, BPSR_INT32, BPSR_SUM,
                              ON_GPU(.stream = held), &first));
    REQUIRE_OK(bpsr_push_pull(trial->job, sum.gpu, greatest.gpu, trial->scale, BPSR_INT32, BPSR_MAX,
                              ON_GPU(.stream = trial->stream), &second));
    sum_once(trial, 3, trial->scale);
    REQUIRE(bpsr_test(second) == BPSR_PENDING);
    hold_release(hold);
    REQUIRE_OK(finish(second));
    REQUIRE_OK(finish(first));
    addend_check(trial, greatest, 1, ~0u, trial->stream);
    tensor_free(trial, addend);
    tensor_free(trial, sum);
    CUDA(cuStreamDestroy, held);
}

/* The urgent tensor is ready just after one of very many batches, and must not wait for its end. */
void try_priority(struct trial *trial) {
    struct tensor bulk = addend_new(trial, 1, 60 * trial->scale, trial->stream);
    struct tensor urgent = addend_new(trial, 2, trial->scale / 4, trial->stream);
    bpsr_queue *queue;
    bpsr_op *op;
    REQUIRE_OK(bpsr_queue_create(&queue));
    struct hold *hold = hold_stream(trial, trial->stream);
    for (int priority = 0; priority < 2; priority++) {
        struct tensor *tensor = priority == 0 ? &bulk : &urgent;
        REQUIRE_OK(bpsr_push_pull(
            trial->job, tensor->gpu, tensor->gpu, tensor->bytes / 4, BPSR_INT32, BPSR_SUM,
            ON_GPU(.stream = trial->stream, .priority = priority, .queue = queue, .user = tensor),
            NULL));
    }
    hold_release(hold);
    for (int place = 0; place < 2; place++) {
        REQUIRE(bpsr_queue_reap(queue, &op, 1, PATIENCE_MS) == 1);
        REQUIRE(bpsr_op_user(op) == (place == 0 ? &urgent : &bulk));
        REQUIRE_OK(bpsr_wait(op));
    }
    bpsr_queue_destroy(queue);
    addend_check(trial, bulk, 1, ~0u, trial->stream);
    addend_check(trial, urgent, 2, ~0u, trial->stream);
}

/* Rank r has r + 1 tensors, and joins with its last still in flight. */
void try_join(struct trial *trial) {
    struct tensor tensors[MOST_RANKS];
    bpsr_op *ops[MOST_RANKS], *join;
    const int steps = trial->rank + 1;
    for (int step = 0; step < steps; step++) {
        tensors[step] = addend_new(trial, (uint64_t)step, 6 * trial->scale, trial->stream);
        ops[step] = start_sum(trial, tensors[step], ON_GPU(.stream = trial->stream));
    }
    REQUIRE_OK(bpsr_join(trial->job, NULL, &join));
    for (int step = 0; step < steps; step++) {
        REQUIRE_OK(finish(ops[step]));
        addend_check(trial, tensors[step], (uint64_t)step, ~0u << step, trial->stream);
    }
    REQUIRE_OK(finish(join));
    sum_once(trial, 20, trial->scale);
}

struct submitter {
    struct trial *trial;
    struct tensor tensor;
    pthread_t thread;
    char name[16];
};

static void *submit(void *argument) {
    struct submitter *self = argument;
    REQUIRE_OK(finish(start_sum(self->trial, self->tensor,
                                ON_GPU(.stream = self->trial->stream, .name = self->name))));
    return NULL;
}

/* Threads that have no context race to make the job's first call. */
void try_threads(struct trial *trial) {
    struct submitter submitters[3];
    for (int i = 0; i < 3; i++) {
        submitters[i].trial = trial;
        submitters[i].tensor = addend_new(trial, (uint64_t)i, trial->scale, trial->stream);
        name_of(i, submitters[i].name);
    }
    for (int i = 0; i < 3; i++)
        REQUIRE(pthread_create(&submitters[i].thread, NULL, submit, &submitters[i]) == 0);
    for (int i = 0; i < 3; i++) {
        pthread_join(submitters[i].thread, NULL);
        addend_check(trial, submitters[i].tensor, (uint64_t)i, ~0u, trial->stream);
    }
}
