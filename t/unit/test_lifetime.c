/* How jobs begin and end, and what they leave behind in their host. */
#include "cluster.h"

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

struct signals {
    void (*handlers[NSIG])(int);
    sigset_t blocked;
};

static void read_signals(struct signals *signals) {
    memset(signals, 0, sizeof *signals);
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action;
        if (sigaction(number, NULL, &action) == 0)
            signals->handlers[number] = action.sa_handler;
    }
    pthread_sigmask(SIG_BLOCK, NULL, &signals->blocked);
}

/* Also fails if one of them could take a signal that the host is waiting for. */
static int count_reactor_threads(void) {
    DIR *tasks = opendir("/proc/self/task");
    REQUIRE(tasks != NULL);
    int count = 0;
    for (const struct dirent *entry; (entry = readdir(tasks)) != NULL;) {
        char path[300], status[8192] = "";
        snprintf(path, sizeof path, "%s/status", entry->d_name);
        int fd = openat(dirfd(tasks), path, O_RDONLY);
        if (fd < 0)
            continue;
        bool ours = read(fd, status, sizeof status - 1) > 0 && strstr(status, "\tbpsr-") != NULL;
        close(fd);
        const char *mask = strstr(status, "SigBlk:");
        uint64_t wanted = 1 << (SIGINT - 1) | 1 << (SIGTERM - 1) | 1 << (SIGCHLD - 1);
        /* A thread that is just exiting has no signal state left to show. */
        if (ours && mask != NULL && strstr(status, "Threads:\t0") == NULL)
            REQUIRE((strtoull(mask + strlen("SigBlk:"), NULL, 16) & wanted) == wanted);
        count += ours;
    }
    closedir(tasks);
    return count;
}

static void test_the_host_keeps_its_signals_and_gets_no_lasting_thread(void **state) {
    struct signals before, during, after;
    struct cluster cluster;
    read_signals(&before);
    cluster_open(&cluster, state, 2);
    read_signals(&during);
    assert_true(count_reactor_threads() >= 3);
    cluster_close(&cluster);
    read_signals(&after);
    assert_memory_equal(&before, &during, sizeof before);
    assert_memory_equal(&before, &after, sizeof before);
    /* The kernel lists a thread for a moment after it has been joined. */
    for (int waited_ms = 0; count_reactor_threads() > 0; waited_ms++) {
        REQUIRE(waited_ms < PATIENCE_MS);
        sleep_ms(1);
    }
}

static void test_the_environment_can_be_ignored(void **state) {
    (void)state;
    bpsr_job *job;
    int descriptors = count_entries("/proc/self/fd");
    REQUIRE(setenv("BPSR_CORES", "many", 1) == 0);
    REQUIRE_STATUS(bpsr_init(&job, BPSR_CONFIG(.size = 1)), BPSR_ERR_CONFIG);
    assert_null(job);
    REQUIRE_OK(bpsr_init(&job, BPSR_CONFIG(.ignore_environment = 1)));
    assert_int_equal(bpsr_size(job), 1);
    REQUIRE_OK(bpsr_shutdown(job));
    unsetenv("BPSR_CORES");
    assert_int_equal(count_entries("/proc/self/fd"), descriptors);
}

static void test_a_join_can_be_cancelled_at_any_moment(void **state) {
    for (uint32_t round = 0; round < 8; round++) {
        /* Rank 0 waits for a peer; rank 1 dials a scheduler that isn't there. */
        uint32_t rank = round % 2;
        struct cluster cluster;
        cluster_prepare(&cluster, state, 2);
        cluster_start_rank(&cluster, rank);
        REQUIRE_STATUS(bpsr_init_wait(cluster.jobs[rank], (int)round / 2 * 3), BPSR_PENDING);
        assert_true(bpsr_rank(cluster.jobs[rank]) < 0 && bpsr_size(cluster.jobs[rank]) < 0);
        bpsr_op *op;
        if (round >= 4)
            REQUIRE_STATUS(bpsr_barrier(cluster.jobs[rank], NULL, &op), BPSR_ERR_ARGUMENT);
        int64_t start_ns = bpsr_clock_ns();
        cluster_close(&cluster);
        assert_true(bpsr_clock_ns() - start_ns < 5 * BPSR_SECOND);
    }
}

static void wait_or_abort(void *context, uint32_t number) {
    if (number == 0) {
        REQUIRE_STATUS(bpsr_init_wait(context, PATIENCE_MS), BPSR_ERR_CANCELLED);
        REQUIRE_MENTION(bpsr_error(), "enough waiting");
    } else {
        sleep_ms(10);
        REQUIRE_OK(bpsr_abort(context, "enough waiting"));
    }
}

static void test_aborting_wakes_a_thread_that_is_joining(void **state) {
    for (uint32_t rank = 0; rank < 2; rank++) {
        struct cluster cluster;
        cluster_prepare(&cluster, state, 2);
        cluster_start_rank(&cluster, rank);
        in_threads(2, wait_or_abort, cluster.jobs[rank]);
        cluster_end(&cluster);
        REQUIRE_STATUS(cluster.statuses[rank], BPSR_ERR_CANCELLED);
    }
}

static void test_aborting_fails_every_rank_with_the_reason(void **state) {
    const size_t count = 200000;
    for (uint32_t quitter = 0; quitter < MOST_RANKS; quitter++) {
        struct cluster cluster;
        uint32_t *tensors[MOST_RANKS];
        bpsr_op *ops[MOST_RANKS];
        cluster_open(&cluster, state, MOST_RANKS);
        for (uint32_t rank = 0; rank < MOST_RANKS; rank++) {
            tensors[rank] = tensor_new(0, rank, count);
            const char *name = rank == quitter ? "unmatched" : "gradient";
            REQUIRE_OK(sum_in_place(cluster.jobs[rank], tensors[rank], count,
                                    BPSR_OPTIONS(.name = name), &ops[rank]));
        }
        REQUIRE_OK(bpsr_abort(cluster.jobs[quitter], "the loss is NaN"));
        REQUIRE_OK(bpsr_abort(cluster.jobs[quitter], "a second thought"));
        for (uint32_t rank = 0; rank < MOST_RANKS; rank++) {
            int status = rank == quitter ? BPSR_ERR_CANCELLED : BPSR_ERR_PEER;
            REQUIRE_STATUS(finish(ops[rank]), status);
            REQUIRE_MENTION(bpsr_error(), "the loss is NaN");
            free(tensors[rank]);
            REQUIRE_STATUS(bpsr_barrier(cluster.jobs[rank], NULL, &ops[rank]), status);
        }
        cluster_end(&cluster);
        for (uint32_t rank = 0; rank < MOST_RANKS; rank++)
            REQUIRE_STATUS(cluster.statuses[rank],
                           rank == quitter ? BPSR_ERR_CANCELLED : BPSR_ERR_PEER);
    }
}

struct parting {
    struct cluster cluster;
    uint32_t leaver;
    bpsr_op *orphan;
};

static void leave_or_stay(void *context, uint32_t rank) {
    struct parting *parting = context;
    bpsr_job *job = parting->cluster.jobs[rank];
    uint32_t *tensor = tensor_new(0, rank, 500000);
    bpsr_op *op;
    if (rank == parting->leaver) {
        REQUIRE_OK(sum_in_place(job, tensor, 500000,
                                BPSR_OPTIONS(.name = "orphan", .user = parting), &parting->orphan));
    } else {
        /* The first may be in flight when the peer leaves; the second comes after. */
        for (int call = 0; call < 2; call++) {
            REQUIRE_OK(sum_in_place(job, tensor, 500000, NULL, &op));
            REQUIRE_STATUS(finish(op), BPSR_ERR_LEFT);
        }
    }
    REQUIRE_OK(bpsr_shutdown(job));
    parting->cluster.jobs[rank] = NULL;
    free(tensor);
}

static void test_shutting_down_cancels_operations_but_keeps_their_handles(void **state) {
    for (uint32_t leaver = 0; leaver < 2; leaver++) {
        struct parting parting = {.leaver = leaver};
        cluster_open(&parting.cluster, state, 2);
        in_threads(2, leave_or_stay, &parting);
        cluster_close(&parting.cluster);
        assert_ptr_equal(bpsr_op_user(parting.orphan), &parting);
        REQUIRE_STATUS(bpsr_test(parting.orphan), BPSR_ERR_CANCELLED);
        REQUIRE_STATUS(bpsr_wait(parting.orphan), BPSR_ERR_CANCELLED);
        REQUIRE_MENTION(bpsr_error(), "orphan");
    }
}

enum {
    IN_FLIGHT = 12,
    IN_FLIGHT_COUNT = 40000,
};

static void leave_in_mid_transfer(void *context, uint32_t rank) {
    struct cluster *cluster = context;
    uint32_t *tensors[IN_FLIGHT];
    bpsr_op *ops[IN_FLIGHT];
    for (uint32_t i = 0; i < IN_FLIGHT; i++)
        tensors[i] = tensor_new(i, rank, IN_FLIGHT_COUNT);
    for (uint32_t i = 0; i < IN_FLIGHT; i++)
        REQUIRE_OK(sum_in_place(cluster->jobs[rank], tensors[i], IN_FLIGHT_COUNT, NULL, &ops[i]));
    REQUIRE(bpsr_wait_for(ops[rank], PATIENCE_MS) != BPSR_PENDING);
    REQUIRE_OK(bpsr_shutdown(cluster->jobs[rank]));
    cluster->jobs[rank] = NULL;
    for (uint32_t i = 0; i < IN_FLIGHT; i++) {
        int status = bpsr_test(ops[i]);
        if (status == BPSR_OK)
            tensor_check_sum(tensors[i], i, cluster->size, IN_FLIGHT_COUNT);
        else if (status != BPSR_ERR_LEFT)
            REQUIRE_STATUS(status, BPSR_ERR_CANCELLED);
        REQUIRE_STATUS(bpsr_wait(ops[i]), status);
        free(tensors[i]);
    }
}

static void test_shutting_down_in_mid_transfer_never_gives_a_wrong_sum(void **state) {
    for (int round = 0; round < 6; round++) {
        struct cluster cluster;
        cluster_open(&cluster, state, MOST_RANKS);
        in_threads(MOST_RANKS, leave_in_mid_transfer, &cluster);
        cluster_close(&cluster);
    }
}

int main(void) {
    /* The first must stay first: it has to see the signals before any job has existed. */
    const struct CMUnitTest tests[] = {
        ON_BOTH_BACKENDS(test_the_host_keeps_its_signals_and_gets_no_lasting_thread),
        cmocka_unit_test(test_the_environment_can_be_ignored),
        ON_BOTH_BACKENDS(test_a_join_can_be_cancelled_at_any_moment),
        ON_BOTH_BACKENDS(test_aborting_wakes_a_thread_that_is_joining),
        ON_BOTH_BACKENDS(test_aborting_fails_every_rank_with_the_reason),
        ON_BOTH_BACKENDS(test_shutting_down_cancels_operations_but_keeps_their_handles),
        ON_BOTH_BACKENDS(test_shutting_down_in_mid_transfer_never_gives_a_wrong_sum),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
