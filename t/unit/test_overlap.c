/* Calls that share memory give what they would if each were waited for. One thread makes all of a
 * rank's calls before the next rank makes any, so every one of them is in flight at once. */
#include "cluster.h"

#include "worker/objects/spans.h"

static bpsr_op *sum(bpsr_job *job, const uint32_t *in, uint32_t *out, size_t count,
                    const char *name) {
    bpsr_op *op;
    REQUIRE_OK(
        bpsr_push_pull(job, in, out, count, BPSR_INT32, BPSR_SUM, BPSR_OPTIONS(.name = name), &op));
    return op;
}

/* ---- The set of spans ---- */

static void test_spans_are_found_as_by_looking_at_each(void **state) {
    (void)state;
    enum {
        SPANS = 200
    };
    struct random random = random_stream(1);
    struct bpsr_spans set = {0};
    struct bpsr_span spans[SPANS] = {0};
    for (uint64_t number = 1; number < 5000; number++) {
        struct bpsr_span *span = &spans[random_below(&random, SPANS)];
        uintptr_t start = random_below(&random, 2000);
        bpsr_spans_remove(&set, span);
        *span = (struct bpsr_span){
            .start = start, .end = start + random_below(&random, 20), .number = number};
        bpsr_spans_add(&set, span);

        span = &spans[random_below(&random, SPANS)];
        struct bpsr_span *found[] = {bpsr_spans_find_earlier(&set, span),
                                     bpsr_spans_find_later(&set, span)};
        bool exists[2] = {0}, is_right[2] = {0};
        for (struct bpsr_span *other = spans; other < spans + SPANS; other++) {
            if (other == span || bpsr_max((int64_t)other->start, (int64_t)span->start) >=
                                     bpsr_min((int64_t)other->end, (int64_t)span->end))
                continue;
            bool is_later = other->number > span->number;
            exists[is_later] = true;
            is_right[is_later] |= found[is_later] == other;
        }
        for (int i = 0; i < 2; i++)
            REQUIRE(exists[i] ? is_right[i] : found[i] == NULL);
    }
}

/* ---- Random programs, against the same calls made one by one on plain arrays ---- */

enum {
    RANKS = 3,
    MOST_COUNT = 20000,
    WORDS = 8 * RANKS * MOST_COUNT,
    CALLS = 80,
};

enum kind {
    PUSH_PULL,
    BROADCAST,
    REDUCE,
    ALL_GATHER,
    REDUCE_SCATTER,
    GATHER,
    SCATTER,
    ALL_TO_ALL,
    PAIR_SUM, /* These two are between the root and the next rank. */
    MESSAGE,
    KINDS,
};

struct call {
    enum kind kind;
    int root;
    size_t count, in[RANKS], out[RANKS]; /* Each rank has offsets of its own. */
    char name[16];
    int32_t priority;
};

static int next_of(int rank) {
    return (rank + 1) % RANKS;
}

static struct call draw_call(struct random *random, int number) {
    struct call call = {.kind = random_below(random, KINDS)};
    call.root = (int)random_below(random, RANKS);
    call.count = 1 + random_below(random, MOST_COUNT);
    call.priority = number; /* The later would overtake. */
    if (random_below(random, 2))
        snprintf(call.name, sizeof call.name, "%u", random_below(random, 5));
    size_t room = RANKS * call.count;
    for (int rank = 0; rank < RANKS; rank++) {
        size_t in = random_below(random, WORDS - room), out;
        do
            out = random_below(random, WORDS - room);
        while (out < in + room && in < out + room);
        bool in_place = call.kind == BROADCAST || (call.kind == PUSH_PULL && in % 2);
        call.in[rank] = in;
        call.out[rank] = in_place ? in : out;
    }
    return call;
}

/* Which block of from's input goes into which of to's output, if any does. */
static bool find_blocks(const struct call *call, int from, int to, size_t *in, size_t *out) {
    enum kind kind = call->kind;
    int root = call->root;
    *in = kind == REDUCE_SCATTER || kind == SCATTER || kind == ALL_TO_ALL ? to : 0;
    *out = kind == ALL_GATHER || kind == GATHER || kind == ALL_TO_ALL ? from : 0;
    if (kind == BROADCAST || kind == SCATTER)
        return from == root;
    if (kind == REDUCE || kind == GATHER)
        return to == root;
    if (kind == PAIR_SUM)
        return next_of(from) != root && next_of(to) != root;
    return kind != MESSAGE || (from == root && to == next_of(root));
}

static void imitate(const struct call *call, uint32_t *const memory[RANKS]) {
    size_t count = call->count, in, out;
    uint32_t *results = allocate(count * RANKS * RANKS * sizeof *results);
    for (int pass = 0; pass < 2; pass++) {
        for (int pair = 0; pair < RANKS * RANKS; pair++) {
            int from = pair / RANKS, to = pair % RANKS;
            if (!find_blocks(call, from, to, &in, &out))
                continue;
            uint32_t *result = results + ((size_t)to * RANKS + out) * count;
            if (pass == 0)
                add_words(result, memory[from] + call->in[from] + in * count, count);
            else
                memcpy(memory[to] + call->out[to] + out * count, result, count * sizeof *result);
        }
    }
    free(results);
}

static int start_in_pair(bpsr_job *job, const struct call *call, const uint32_t *in, uint32_t *out,
                         bpsr_options *options, bpsr_op **op) {
    int root = call->root, rank = bpsr_rank(job);
    if (next_of(rank) == root)
        return 0;
    if (call->kind == MESSAGE && rank == root)
        return bpsr_send(job, in, call->count, BPSR_INT32, next_of(root), call->priority, options,
                         op);
    if (call->kind == MESSAGE)
        return bpsr_receive(job, out, call->count, BPSR_INT32,
                            call->count % 2 ? root : BPSR_ANY_SOURCE, call->priority, options, op);
    char name[16];
    snprintf(name, sizeof name, "pair %d", call->priority);
    REQUIRE_OK(bpsr_group_create(job, (int[]){root, next_of(root)}, 2, name, &options->group));
    int status = bpsr_push_pull(job, in, out, call->count, BPSR_INT32, BPSR_SUM, options, op);
    bpsr_group_destroy(options->group);
    return status;
}

static int start(bpsr_job *job, const struct call *call, uint32_t *memory, bpsr_op **op) {
    uint32_t *in = memory + call->in[bpsr_rank(job)], *out = memory + call->out[bpsr_rank(job)];
    bpsr_options options = *BPSR_OPTIONS(.name = call->name, .priority = call->priority);
    size_t count = call->count;
    switch (call->kind) {
    case PUSH_PULL:
        return bpsr_push_pull(job, in, out, count, BPSR_INT32, BPSR_SUM, &options, op);
    case BROADCAST:
        return bpsr_broadcast(job, in, count, BPSR_INT32, call->root, &options, op);
    case REDUCE:
        return bpsr_reduce(job, in, out, count, BPSR_INT32, BPSR_SUM, call->root, &options, op);
    case ALL_GATHER:
        return bpsr_all_gather(job, in, out, count, NULL, BPSR_INT32, &options, op);
    case REDUCE_SCATTER:
        return bpsr_reduce_scatter(job, in, out, count, NULL, BPSR_INT32, BPSR_SUM, &options, op);
    case GATHER:
        return bpsr_gather(job, in, out, count, NULL, BPSR_INT32, call->root, &options, op);
    case SCATTER:
        return bpsr_scatter(job, in, out, count, NULL, BPSR_INT32, call->root, &options, op);
    case ALL_TO_ALL:
        return bpsr_all_to_all(job, in, out, count, NULL, NULL, BPSR_INT32, &options, op);
    default:
        return start_in_pair(job, call, in, out, &options, op);
    }
}

/* With adds_server, the calls that wait for the last rank are bounced into a new epoch. */
static void check_program(struct cluster *cluster, uint64_t seed, bool adds_server) {
    struct random random = random_stream(seed);
    struct call calls[CALLS];
    bpsr_op *ops[RANKS][CALLS] = {0};
    uint32_t *memory[RANKS], *expected[RANKS];
    for (int i = 0; i < CALLS; i++)
        calls[i] = draw_call(&random, i);
    for (int rank = 0; rank < RANKS; rank++) {
        memory[rank] = tensor_new(seed, rank, WORDS);
        expected[rank] = tensor_new(seed, rank, WORDS);
        if (adds_server && rank == RANKS - 1)
            cluster_add_server(cluster);
        for (int i = 0; i < CALLS; i++)
            REQUIRE_OK(start(cluster->jobs[rank], &calls[i], memory[rank], &ops[rank][i]));
    }
    for (int i = 0; i < CALLS; i++) {
        imitate(&calls[i], expected);
        for (int rank = 0; rank < RANKS; rank++)
            REQUIRE(ops[rank][i] == NULL || finish(ops[rank][i]) == 0);
    }
    for (int rank = 0; rank < RANKS; rank++) {
        REQUIRE(memcmp(memory[rank], expected[rank], WORDS * sizeof **memory) == 0);
        free(memory[rank]);
        free(expected[rank]);
    }
}

static void test_random_programs_give_what_one_call_at_a_time_would(void **state) {
    static const char *const layouts[] = {"012", "000", "010"};
    for (size_t i = 0; i < BPSR_COUNT(layouts); i++) {
        struct cluster cluster;
        cluster_open_on(&cluster, state, layouts[i], 0);
        check_program(&cluster, i, false);
        cluster_close(&cluster);
    }
}

static void test_the_order_holds_through_a_change_of_servers(void **state) {
    struct cluster cluster;
    cluster_open_at_scheduler(&cluster, state, RANKS);
    check_program(&cluster, 10, true);
    cluster_close(&cluster);
}

/* ---- Particular cases, on two ranks ---- */

enum {
    COMPRESSED_COUNT = 1 << 15 /* Smaller tensors go as they are. */
};

/* Returns when core 0 has taken this thread's calls so far. */
static void let_arrive(bpsr_job *job) {
    bpsr_group *alone;
    bpsr_op *op;
    REQUIRE_OK(bpsr_group_create(job, (int[]){bpsr_rank(job)}, 1, NULL, &alone));
    REQUIRE_OK(bpsr_barrier(job, BPSR_OPTIONS(.group = alone), &op));
    REQUIRE_OK(finish(op));
    bpsr_group_destroy(alone);
}

static void test_readers_and_neighbours_do_not_wait(void **state) {
    struct cluster cluster;
    cluster_open(&cluster, state, 2);
    uint32_t words[2][3] = {{1}, {2}};
    bpsr_op *ops[2][2];
    for (int rank = 0; rank < 2; rank++) {
        for (int i = 0; i < 2; i++)
            ops[rank][i] =
                sum(cluster.jobs[rank], words[rank], &words[rank][1 + i], 1, i == rank ? "a" : "b");
    }
    for (int i = 0; i < 4; i++) {
        REQUIRE_OK(finish(ops[i / 2][i % 2]));
        REQUIRE(words[i / 2][1 + i % 2] == 3);
    }
    cluster_close(&cluster);
}

static void test_opposite_orders_are_named_as_the_cause(void **state) {
    struct cluster cluster;
    cluster_open(&cluster, state, 2);
    uint32_t words[3] = {0};
    bpsr_op *ops[4];
    bpsr_op *receive, *send;
    /* Rank 1's clock starts only when this has come, and so after all four calls. */
    REQUIRE_OK(bpsr_receive(cluster.jobs[1], &words[1], 1, BPSR_INT32, 0, 0, NULL, &receive));
    for (int i = 0; i < 4; i++) {
        const bpsr_options *options =
            BPSR_OPTIONS(.name = i % 3 == 0 ? "a" : "b", .timeout_ms = i == 2 ? 100 : 0);
        REQUIRE_OK(sum_in_place(cluster.jobs[i / 2], &words[i / 2], 1, options, &ops[i]));
    }
    REQUIRE_OK(bpsr_send(cluster.jobs[0], &words[2], 1, BPSR_INT32, 1, 0, NULL, &send));
    REQUIRE_OK(finish(receive));
    finish(send);
    for (int i = 0; i < 4; i++) {
        REQUIRE_STATUS(finish(ops[i]), BPSR_ERR_TIMEOUT);
        REQUIRE_MENTION(bpsr_error(), "rank 1*\"a\" (call 1)*memory");
    }
    cluster_end(&cluster);
}

/* Only rank 0 feeds one call into the next, but rank 1 must not get their results either. */
static void test_a_failure_reaches_the_calls_that_it_was_to_feed(void **state) {
    struct cluster cluster;
    cluster_open(&cluster, state, 2);
    static float chain[4][COMPRESSED_COUNT], apart[8][COMPRESSED_COUNT];
    float fresh[2] = {1, 2};
    bpsr_op *ops[2][4];
    for (int rank = 0; rank < 2; rank++) {
        bpsr_job *job = cluster.jobs[rank];
        for (size_t i = 0; i < 3; i++) {
            float *in = rank == 0 ? chain[i] : apart[2 * i];
            float *out = rank == 0 ? chain[i + 1] : apart[2 * i + 1];
            const bpsr_options *options =
                BPSR_OPTIONS(.name = "x", .compression = i == 1 ? "onebit" : "none");
            REQUIRE_OK(bpsr_push_pull(job, in, out, COMPRESSED_COUNT, BPSR_FLOAT32,
                                      i == 0 && rank == 0 ? BPSR_MAX : BPSR_SUM, options,
                                      &ops[rank][i]));
        }
        REQUIRE_OK(bpsr_push_pull(job, &fresh[rank], rank == 0 ? chain[1] : apart[7], 1,
                                  BPSR_FLOAT32, BPSR_SUM, NULL, &ops[rank][3]));
        let_arrive(job);
    }
    for (int rank = 0; rank < 2; rank++) {
        for (int i = 0; i < 3; i++) {
            REQUIRE_STATUS(finish(ops[rank][i]), BPSR_ERR_MISMATCH);
            REQUIRE_MENTION(bpsr_error(), i == 0 ? "submitted" : "input was to come from");
        }
        REQUIRE_OK(finish(ops[rank][3]));
    }
    REQUIRE(chain[1][0] == 3 && apart[7][0] == 3);
    cluster_close(&cluster);
}

static void test_an_update_waits_for_its_delta_and_fails_with_it(void **state) {
    struct cluster cluster;
    cluster_open(&cluster, state, 2);
    const bpsr_options *named = BPSR_OPTIONS(.name = "w");
    float weights[2] = {100, 0}, deltas[2] = {1, 2};
    bpsr_op *shares[2], *sums[2], *update;
    for (int rank = 0; rank < 2; rank++)
        REQUIRE_OK(bpsr_share_weights(cluster.jobs[rank], &weights[rank], 1, BPSR_FLOAT32, named,
                                      &shares[rank]));
    for (int fails = 1; fails >= 0; fails--) {
        for (int rank = 0; rank < 2; rank++) {
            REQUIRE_OK(bpsr_push_pull(cluster.jobs[rank], &deltas[rank], &deltas[rank], 1,
                                      BPSR_FLOAT32, fails && rank ? BPSR_MAX : BPSR_SUM, NULL,
                                      &sums[rank]));
            if (rank == 0)
                REQUIRE_OK(bpsr_update_weights(cluster.jobs[0], deltas, weights, 1, BPSR_FLOAT32,
                                               named, &update));
            let_arrive(cluster.jobs[rank]);
        }
        REQUIRE((finish(sums[0]) != 0) == fails && (finish(sums[1]) != 0) == fails);
        REQUIRE_STATUS(finish(update), fails ? BPSR_ERR_MISMATCH : 0);
        REQUIRE(weights[0] == (fails ? 100 : 103));
    }
    REQUIRE(finish(shares[0]) == 0 && finish(shares[1]) == 0);
    cluster_close(&cluster);
}

static void test_a_state_is_restored_from_what_an_earlier_call_leaves(void **state) {
    struct cluster cluster;
    cluster_open(&cluster, state, 2);
    bpsr_job *job = cluster.jobs[0];
    const bpsr_options *named = BPSR_OPTIONS(.name = "g", .compression = "onebit");
    static float gradients[2][COMPRESSED_COUNT] = {{1}, {2}};
    bpsr_op *ops[3];
    for (int rank = 0; rank < 2; rank++)
        REQUIRE_OK(bpsr_push_pull(cluster.jobs[rank], gradients[rank], gradients[rank],
                                  COMPRESSED_COUNT, BPSR_FLOAT32, BPSR_SUM, named, &ops[rank]));
    REQUIRE(finish(ops[0]) == 0 && finish(ops[1]) == 0);
    void *saved;
    size_t bytes;
    named = BPSR_OPTIONS(.name = "g");
    REQUIRE_OK(bpsr_get_compression_state(job, &saved, &bytes, named, &ops[0]));
    REQUIRE_OK(finish(ops[0]));
    REQUIRE(bytes > 0);
    void *zeros = allocate(bytes);
    REQUIRE_OK(bpsr_receive(job, saved, bytes, BPSR_UINT8, 1, 0, NULL, &ops[0]));
    REQUIRE_OK(bpsr_set_compression_state(job, saved, bytes, named, &ops[1]));
    REQUIRE_OK(bpsr_send(cluster.jobs[1], zeros, bytes, BPSR_UINT8, 0, 0, NULL, &ops[2]));
    REQUIRE(finish(ops[0]) == 0 && finish(ops[2]) == 0);
    REQUIRE_STATUS(finish(ops[1]), BPSR_ERR_ARGUMENT);
    REQUIRE_MENTION(bpsr_error(), "not a state of compression");
    free(zeros);
    free(saved);
    cluster_close(&cluster);
}

static void test_a_join_follows_the_calls_that_wait(void **state) {
    struct cluster cluster;
    cluster_open(&cluster, state, 2);
    uint32_t words[2] = {1, 2};
    bpsr_op *ops[7], **op = ops;
    for (int rank = 0; rank < 2; rank++) {
        for (int i = 0; i < 2 + rank; i++)
            *op++ = sum(cluster.jobs[rank], &words[rank], &words[rank], 1, NULL);
        REQUIRE_OK(bpsr_join(cluster.jobs[rank], NULL, op++));
    }
    while (op-- > ops)
        REQUIRE_OK(finish(*op));
    REQUIRE(words[0] == 6 && words[1] == 6);
    cluster_close(&cluster);
}

static void test_a_shutdown_cancels_the_calls_that_wait(void **state) {
    struct cluster cluster;
    cluster_open_on(&cluster, state, "00", 0); /* So that rank 1 serves nobody, and may go first. */
    uint32_t word = 1;
    bpsr_op *ops[3];
    REQUIRE_OK(
        bpsr_receive(cluster.jobs[1], &word, 1, BPSR_INT32, BPSR_ANY_SOURCE, 0, NULL, &ops[0]));
    for (int i = 1; i < 3; i++)
        ops[i] = sum(cluster.jobs[1], &word, &word, 1, NULL);
    bpsr_shutdown(cluster.jobs[1]);
    cluster.jobs[1] = NULL;
    for (int i = 0; i < 3; i++)
        REQUIRE_STATUS(finish(ops[i]), BPSR_ERR_CANCELLED);
    cluster_end(&cluster);
}

/* Each of the second half needs each of the first, which end in reverse: 400 million pairs. */
static void test_very_many_calls_may_wait_for_very_many(void **state) {
#ifdef __SANITIZE_THREAD__
    print_message("ThreadSanitizer is too slow for so many operations\n");
    skip();
#endif
    enum {
        HALF = 20000
    };
    struct cluster cluster;
    cluster_open(&cluster, state, 2);
    uint32_t *words = allocate(HALF * sizeof *words), *numbers = tensor_new(1, 0, HALF);
    bpsr_op **ops = allocate(sizeof(bpsr_op * [3 * HALF]));
    for (int i = 0; i < HALF; i++)
        REQUIRE_OK(bpsr_receive(cluster.jobs[0], &words[i], 1, BPSR_INT32, 1, i, NULL, &ops[i]));
    /* A broadcast's root only reads, and in a group of one it moves nothing. */
    bpsr_group *alone;
    REQUIRE_OK(bpsr_group_create(cluster.jobs[0], (int[]){0}, 1, NULL, &alone));
    for (int i = 0; i < HALF; i++)
        REQUIRE_OK(bpsr_broadcast(cluster.jobs[0], words, HALF, BPSR_INT32, 0,
                                  BPSR_OPTIONS(.group = alone), &ops[HALF + i]));
    for (int i = HALF - 1; i >= 0; i--) {
        REQUIRE_STATUS(bpsr_test(ops[HALF + i]), BPSR_PENDING);
        REQUIRE_OK(
            bpsr_send(cluster.jobs[1], &numbers[i], 1, BPSR_INT32, 0, i, NULL, &ops[2 * HALF + i]));
    }
    for (int i = 0; i < 3 * HALF; i++)
        REQUIRE_OK(finish(ops[i]));
    REQUIRE(memcmp(words, numbers, HALF * sizeof *words) == 0);
    bpsr_group_destroy(alone);
    free(words);
    free(numbers);
    free(ops);
    cluster_close(&cluster);
}

#define ON_LIBEVENT(test) cmocka_unit_test_prestate(test, &backends[1])

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_spans_are_found_as_by_looking_at_each),
        ON_BOTH_BACKENDS(test_random_programs_give_what_one_call_at_a_time_would),
        ON_LIBEVENT(test_the_order_holds_through_a_change_of_servers),
        ON_LIBEVENT(test_readers_and_neighbours_do_not_wait),
        ON_LIBEVENT(test_opposite_orders_are_named_as_the_cause),
        ON_LIBEVENT(test_a_failure_reaches_the_calls_that_it_was_to_feed),
        ON_LIBEVENT(test_an_update_waits_for_its_delta_and_fails_with_it),
        ON_LIBEVENT(test_a_state_is_restored_from_what_an_earlier_call_leaves),
        ON_LIBEVENT(test_a_join_follows_the_calls_that_wait),
        ON_LIBEVENT(test_a_shutdown_cancels_the_calls_that_wait),
        ON_LIBEVENT(test_very_many_calls_may_wait_for_very_many),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
