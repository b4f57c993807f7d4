/* Reduce, and the collectives in blocks, in groups and in the whole job. One thread plays all
 * ranks, each in a random order of its own. */
#include "cluster.h"

enum kind {
    PUSH_PULL,
    BROADCAST,
    REDUCE,
    ALL_GATHER,
    REDUCE_SCATTER,
    GATHER,
    SCATTER,
    ALL_TO_ALL,
    KINDS,
};

enum {
    CALLS = 32,
    GROUPS = 4,
    GUARD = 0x5a5a5a5a,
};

struct team {
    uint32_t size, ranks[MOST_RANKS];
    bpsr_group *handles[MOST_RANKS]; /* By the team's own numbers, like all that follows. */
};

/* Whatever the collective, a receiver's block from a sender has sizes[sender][receiver] elements.
 */
struct call {
    enum kind kind;
    const struct team *team;
    uint32_t root;
    bool even, in_place;
    size_t sizes[MOST_RANKS][MOST_RANKS];
    char name[16];
    struct part {
        uint32_t *in, *out, *expected;
        size_t in_count, out_count, in_offsets[MOST_RANKS], out_offsets[MOST_RANKS];
        bpsr_op *op;
    } parts[MOST_RANKS];
};

static size_t random_count(struct random *random) {
    static const uint32_t bounds[] = {1, 3, 2000, 40000, 400000};
    return random_below(random, bounds[random_below(random, BPSR_COUNT(bounds))]);
}

static bool is_summed(enum kind kind) {
    return kind == PUSH_PULL || kind == REDUCE || kind == REDUCE_SCATTER;
}

static bool has_block_for_each(enum kind kind) {
    return kind == REDUCE_SCATTER || kind == SCATTER || kind == ALL_TO_ALL;
}

static void choose_sizes(struct call *call, struct random *random) {
    size_t drawn[MOST_RANKS][MOST_RANKS];
    for (uint32_t i = 0; i < MOST_RANKS * MOST_RANKS; i++)
        drawn[i / MOST_RANKS][i % MOST_RANKS] = random_count(random);
    enum kind kind = call->kind;
    bool by_sender = !call->even && (kind == ALL_GATHER || kind == GATHER || kind == ALL_TO_ALL);
    bool by_receiver = !call->even && has_block_for_each(kind);
    for (uint32_t from = 0; from < call->team->size; from++) {
        for (uint32_t to = 0; to < call->team->size; to++) {
            bool silent = ((kind == BROADCAST || kind == SCATTER) && from != call->root) ||
                          ((kind == REDUCE || kind == GATHER) && to != call->root);
            call->sizes[from][to] = silent ? 0 : drawn[by_sender ? from : 0][by_receiver ? to : 0];
        }
    }
}

static void make_buffers(struct call *call, uint32_t rank, struct random *random) {
    struct part *part = &call->parts[rank];
    for (uint32_t other = 0; other < call->team->size; other++) {
        size_t sent = call->sizes[rank][other], received = call->sizes[other][rank];
        part->in_offsets[other] = has_block_for_each(call->kind) ? part->in_count : 0;
        part->out_offsets[other] = is_summed(call->kind) ? 0 : part->out_count;
        if (part->in_offsets[other] + sent > part->in_count)
            part->in_count = part->in_offsets[other] + sent;
        part->out_count = part->out_offsets[other] + received;
    }
    part->in = allocate((part->in_count + 1) * sizeof(uint32_t));
    part->out = allocate((part->out_count + 1) * sizeof(uint32_t));
    part->expected = allocate((part->out_count + 1) * sizeof(uint32_t));
    random_fill(random, part->in, part->in_count * sizeof(uint32_t));
    random_fill(random, part->out, part->out_count * sizeof(uint32_t));
    part->out[part->out_count] = part->expected[part->out_count] = GUARD;
}

static void prepare(struct call *call, struct random *random) {
    uint32_t size = call->team->size;
    call->root = random_below(random, size);
    call->even = random_below(random, 2);
    call->in_place = random_below(random, 2);
    choose_sizes(call, random);
    for (uint32_t rank = 0; rank < size; rank++)
        make_buffers(call, rank, random);
    for (uint32_t from = 0; from < size; from++) {
        for (uint32_t to = 0; to < size; to++) {
            const struct part *sender = &call->parts[from], *receiver = &call->parts[to];
            add_words(receiver->expected + receiver->out_offsets[from],
                      sender->in + sender->in_offsets[to], call->sizes[from][to]);
        }
    }
}

/* In place, the one block is moved to, or taken from, its place among all. */
static bool sends_from_output(const struct call *call, uint32_t rank) {
    return call->kind == BROADCAST ||
           (call->in_place && !has_block_for_each(call->kind) &&
            (rank == call->root || call->kind == PUSH_PULL || call->kind == ALL_GATHER));
}

static bool receives_into_input(const struct call *call, uint32_t rank) {
    return call->in_place &&
           (call->kind == REDUCE_SCATTER || (call->kind == SCATTER && rank == call->root));
}

static int submit(bpsr_job *job, struct call *call, uint32_t rank, int32_t priority) {
    struct part *part = &call->parts[rank];
    const bpsr_options *options =
        BPSR_OPTIONS(.name = call->name, .group = call->team->handles[rank], .priority = priority);
    size_t row[MOST_RANKS], column[MOST_RANKS];
    for (uint32_t other = 0; other < MOST_RANKS; other++) {
        row[other] = call->sizes[rank][other];
        column[other] = call->sizes[other][rank];
    }
    const size_t *sent = call->even ? NULL : row, *received = call->even ? NULL : column;
    uint32_t *in = part->in, *out = part->out;
    if (sends_from_output(call, rank))
        in = memcpy(out + part->out_offsets[rank], in, part->in_count * sizeof *in);
    if (receives_into_input(call, rank))
        out = in + part->in_offsets[rank];
    int root = (int)call->root;
    bpsr_op **op = &part->op;
    switch (call->kind) {
    case PUSH_PULL:
        return bpsr_push_pull(job, in, out, row[0], BPSR_INT32, BPSR_SUM, options, op);
    case BROADCAST:
        return bpsr_broadcast(job, out, column[root], BPSR_INT32, root, options, op);
    case REDUCE:
        return bpsr_reduce(job, in, rank == call->root ? out : NULL, row[root], BPSR_INT32,
                           BPSR_SUM, root, options, op);
    case ALL_GATHER:
        return bpsr_all_gather(job, in, out, row[0], received, BPSR_INT32, options, op);
    case REDUCE_SCATTER:
        return bpsr_reduce_scatter(job, in, out, column[0], sent, BPSR_INT32, BPSR_SUM, options,
                                   op);
    case GATHER:
        return bpsr_gather(job, in, rank == call->root ? out : NULL, row[root], received,
                           BPSR_INT32, root, options, op);
    case SCATTER:
        return bpsr_scatter(job, rank == call->root ? in : NULL, out, column[root], sent,
                            BPSR_INT32, root, options, op);
    default:
        return bpsr_all_to_all(job, in, out, row[0], sent, received, BPSR_INT32, options, op);
    }
}

static void check_and_free(struct call *call) {
    for (uint32_t rank = 0; rank < call->team->size; rank++) {
        struct part *part = &call->parts[rank];
        REQUIRE_OK(finish(part->op));
        if (receives_into_input(call, rank))
            memcpy(part->out, part->in + part->in_offsets[rank],
                   part->out_count * sizeof(uint32_t));
        if (memcmp(part->out, part->expected, (part->out_count + 1) * sizeof(uint32_t)) != 0)
            give_up(__FILE__, __LINE__, "kind %d is wrong on member %u", (int)call->kind, rank);
        free(part->in);
        free(part->out);
        free(part->expected);
    }
}

static void make_team(struct team *team, struct cluster *cluster, uint32_t size, const char *name,
                      struct random *random) {
    int ranks[MOST_RANKS];
    *team = (struct team){.size = size};
    random_order(random, team->ranks, MOST_RANKS);
    for (uint32_t i = 0; i < MOST_RANKS; i++)
        ranks[i] = (int)(team->ranks[i] = name != NULL ? team->ranks[i] : i);
    for (uint32_t i = 0; name != NULL && i < size; i++) {
        REQUIRE_OK(
            bpsr_group_create(cluster->jobs[ranks[i]], ranks, size, name, &team->handles[i]));
        REQUIRE(bpsr_group_rank(team->handles[i]) == (int)i);
        REQUIRE(bpsr_group_size(team->handles[i]) == (int)size);
    }
}

static void run_round(struct cluster *cluster, struct random *random) {
    struct team teams[GROUPS];
    struct call *calls = allocate(CALLS * sizeof *calls);
    make_team(&teams[0], cluster, MOST_RANKS, NULL, random);
    for (uint32_t i = 1; i < GROUPS; i++)
        make_team(&teams[i], cluster, 1 + random_below(random, MOST_RANKS),
                  (char[]){(char)('a' + i), 0}, random);
    for (uint32_t i = 0; i < CALLS; i++) {
        calls[i].kind = i % KINDS;
        calls[i].team = &teams[i / KINDS];
        snprintf(calls[i].name, sizeof calls[i].name, "kind %u", i % KINDS);
        prepare(&calls[i], random);
    }
    for (uint32_t job_rank = 0; job_rank < MOST_RANKS; job_rank++) {
        uint32_t order[CALLS];
        random_order(random, order, CALLS);
        for (uint32_t i = 0; i < CALLS * MOST_RANKS; i++) {
            struct call *call = &calls[order[i / MOST_RANKS]];
            uint32_t rank = i % MOST_RANKS;
            if (rank < call->team->size && call->team->ranks[rank] == job_rank)
                REQUIRE_OK(
                    submit(cluster->jobs[job_rank], call, rank, (int32_t)random_below(random, 5)));
        }
    }
    /* While their operations are in flight. */
    for (uint32_t i = 0; i < GROUPS * MOST_RANKS; i++)
        bpsr_group_destroy(teams[i / MOST_RANKS].handles[i % MOST_RANKS]);
    for (uint32_t i = 0; i < CALLS; i++)
        check_and_free(&calls[i]);
    free(calls);
}

static void test_every_collective_in_several_groups_at_once(void **state) {
    static const uint32_t server_counts[] = {0, 1, MOST_RANKS};
    struct random random = random_stream(backend_of(state));
    for (size_t i = 0; i < BPSR_COUNT(server_counts); i++) {
        struct cluster cluster;
        cluster_open_with_servers(&cluster, state, MOST_RANKS, server_counts[i]);
        for (int round = 0; round < 3; round++)
            run_round(&cluster, &random);
        cluster_close(&cluster);
    }
}

static void test_every_collective_on_shared_machines(void **state) {
    static const char *const layouts[] = {SHARED_LAYOUTS};
    struct random random = random_stream(10 + backend_of(state));
    for (uint32_t i = 0; i < 2 * BPSR_COUNT(layouts); i++) {
        struct cluster cluster;
        cluster_open_on(&cluster, state, layouts[i / 2], i % 2);
        run_round(&cluster, &random);
        cluster_close(&cluster);
    }
}

static void expect_mismatch(struct cluster *cluster, bpsr_op **ops, const char *words) {
    for (uint32_t rank = 0; rank < cluster->size; rank++) {
        if (ops[rank] == NULL)
            continue;
        REQUIRE_STATUS(finish(ops[rank]), BPSR_ERR_MISMATCH);
        REQUIRE_MENTION(bpsr_error(), words);
    }
}

static void check_calls_that_differ(void **state, const char *layout) {
    enum {
        BLOCK = 100000
    };
    struct cluster cluster;
    struct random random = random_stream(7);
    bpsr_op *ops[MOST_RANKS];
    uint32_t *in = tensor_new(0, 0, (size_t)MOST_RANKS * BLOCK), *outs[MOST_RANKS];
    cluster_open_on(&cluster, state, layout, 0);
    for (uint32_t rank = 0; rank < MOST_RANKS; rank++) {
        outs[rank] = tensor_new(1, rank, (size_t)MOST_RANKS * BLOCK);
        /* The totals agree, and only rank 3 is wrong about who sends it how much. */
        size_t expected[MOST_RANKS] = {BLOCK, BLOCK - 1, BLOCK + 1, BLOCK};
        REQUIRE_OK(bpsr_all_to_all(cluster.jobs[rank], in, outs[rank], BLOCK, NULL,
                                   rank == 3 ? expected : NULL, BPSR_INT32, NULL, &ops[rank]));
    }
    expect_mismatch(&cluster, ops, "all-to-all*int32*counts*pair");
    for (uint32_t rank = 0; rank < MOST_RANKS; rank++)
        REQUIRE_OK(bpsr_gather(cluster.jobs[rank], in, outs[rank], rank == 2 ? 0 : BLOCK, NULL,
                               BPSR_INT32, 1, NULL, &ops[rank]));
    expect_mismatch(&cluster, ops, "gather to rank 1*int32*counts");
    for (uint32_t rank = 0; rank < MOST_RANKS; rank++) {
        size_t counts[MOST_RANKS] = {BLOCK, BLOCK - 1, BLOCK + 1, BLOCK};
        REQUIRE_OK(bpsr_all_gather(cluster.jobs[rank], in, outs[rank], BLOCK,
                                   rank == 3 ? counts : NULL, BPSR_INT32, NULL, &ops[rank]));
    }
    expect_mismatch(&cluster, ops, "rank 3*all-gather*400000 int32*uneven");
    REQUIRE_OK(bpsr_reduce_scatter(cluster.jobs[0], in, outs[0], BLOCK, NULL, BPSR_INT32, BPSR_MAX,
                                   NULL, &ops[0]));
    for (uint32_t rank = 1; rank < MOST_RANKS; rank++)
        REQUIRE_OK(bpsr_all_gather(cluster.jobs[rank], in, outs[rank], BLOCK, NULL, BPSR_INT32,
                                   NULL, &ops[rank]));
    expect_mismatch(&cluster, ops, "rank 0*reduce-scatter (max)");
    for (uint32_t rank = 0; rank < MOST_RANKS; rank++)
        REQUIRE_STATUS(bpsr_all_to_all(cluster.jobs[rank], in, rank == 1 ? in : outs[rank], BLOCK,
                                       NULL, NULL, BPSR_INT32, NULL, &ops[rank]),
                       rank == 1 ? BPSR_ERR_ARGUMENT : BPSR_OK);
    expect_mismatch(&cluster, ops, "rank 1*refused*bpsr_all_to_all*overlap");
    /* Sizes that take different ways. */
    for (uint32_t rank = 0; rank < MOST_RANKS; rank++)
        REQUIRE_OK(
            sum_in_place(cluster.jobs[rank], outs[rank], rank == 2 ? 1 : BLOCK, NULL, &ops[rank]));
    expect_mismatch(&cluster, ops, "rank 2*push-pull (sum)*1 int32");
    run_round(&cluster, &random);
    cluster_close(&cluster);
    free(in);
    for (uint32_t rank = 0; rank < MOST_RANKS; rank++)
        free(outs[rank]);
}

static void test_calls_that_differ_fail_on_every_rank_and_the_next_works(void **state) {
    static const char *const layouts[] = {"0123", SHARED_LAYOUTS};
    for (size_t i = 0; i < BPSR_COUNT(layouts); i++)
        check_calls_that_differ(state, layouts[i]);
}

static void test_a_group_goes_on_after_others_have_left(void **state) {
    struct cluster cluster;
    bpsr_group *groups[2], *bad;
    bpsr_op *ops[2];
    uint32_t *tensors[2];
    cluster_open_with_servers(&cluster, state, 3, 3);
    REQUIRE_STATUS(bpsr_group_create(cluster.jobs[2], (int[]){0, 1}, 2, NULL, &bad),
                   BPSR_ERR_ARGUMENT);
    REQUIRE_STATUS(bpsr_group_create(cluster.jobs[2], (int[]){2, 2}, 2, NULL, &bad),
                   BPSR_ERR_ARGUMENT);
    REQUIRE_STATUS(bpsr_group_create(cluster.jobs[2], (int[]){2, 3}, 2, NULL, &bad),
                   BPSR_ERR_ARGUMENT);
    REQUIRE_OK(bpsr_shutdown(cluster.jobs[2]));
    cluster.jobs[2] = NULL;
    for (uint32_t rank = 0; rank < 2; rank++) {
        tensors[rank] = tensor_new(5, rank, 300000);
        REQUIRE_OK(bpsr_group_create(cluster.jobs[rank], (int[]){0, 1}, 2, NULL, &groups[rank]));
        REQUIRE_OK(sum_in_place(cluster.jobs[rank], tensors[rank], 300000,
                                BPSR_OPTIONS(.group = groups[rank]), &ops[rank]));
    }
    for (uint32_t rank = 0; rank < 2; rank++) {
        REQUIRE_OK(finish(ops[rank]));
        tensor_check_sum(tensors[rank], 5, 2, 300000);
        bpsr_group_destroy(groups[rank]);
        free(tensors[rank]);
    }
    cluster_close(&cluster);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_BOTH_BACKENDS(test_every_collective_in_several_groups_at_once),
        ON_BOTH_BACKENDS(test_every_collective_on_shared_machines),
        ON_BOTH_BACKENDS(test_calls_that_differ_fail_on_every_rank_and_the_next_works),
        ON_BOTH_BACKENDS(test_a_group_goes_on_after_others_have_left),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
