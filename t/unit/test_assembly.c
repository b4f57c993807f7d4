#include "support.h"

#include "sched/assembly.h"

enum {
    MOST_MACHINES = 5,
    MOST_NODES = 32,
};

static struct bpsr_assembly assembly;
static struct bpsr_applicant applicants[MOST_NODES], *seats[MOST_NODES];
static uint32_t applicant_count, machine_of[MOST_NODES];
static struct bpsr_fault fault;

static struct bpsr_application silent(enum bpsr_role role) {
    return (struct bpsr_application){.role = role,
                                     .rank = BPSR_UNSET,
                                     .size = BPSR_UNSET,
                                     .local_rank = BPSR_UNSET,
                                     .local_size = BPSR_UNSET,
                                     .machine_id = BPSR_UNSET,
                                     .machine_count = BPSR_UNSET,
                                     .server_count = BPSR_UNSET,
                                     .partition_bytes = BPSR_UNSET};
}

/* As torchrun starts it. */
static struct bpsr_application ranked(uint32_t rank, uint32_t size, uint32_t machine) {
    struct bpsr_application application = silent(BPSR_ROLE_WORKER);
    application.rank = (int32_t)rank;
    application.size = (int32_t)size;
    application.machine.low = machine;
    return application;
}

/* As bpslaunch starts it. */
static struct bpsr_application placed(uint32_t machine, uint32_t local_rank, uint32_t local_size) {
    struct bpsr_application application = silent(BPSR_ROLE_WORKER);
    application.machine_id = (int32_t)machine;
    application.local_rank = (int32_t)local_rank;
    application.local_size = (int32_t)local_size;
    application.machine.low = machine;
    return application;
}

static void begin(int32_t machine_count, int32_t server_count) {
    struct bpsr_application own = silent(BPSR_ROLE_SCHEDULER);
    own.machine_count = machine_count;
    own.server_count = server_count;
    if (applicant_count > 0)
        bpsr_assembly_clear(&assembly);
    bpsr_assembly_init(&assembly, &own);
    applicant_count = 0;
}

static int admit(struct bpsr_application application) {
    struct bpsr_applicant *applicant = &applicants[applicant_count];
    *applicant = (struct bpsr_applicant){.application = application};
    snprintf(applicant->origin, sizeof applicant->origin, "host%u", applicant_count++);
    return bpsr_assembly_admit(&assembly, applicant, &fault);
}

/* Admits the applications in a random order, and expects each to get the number of its index. */
static void assemble(struct random *random, const struct bpsr_application *applications,
                     uint32_t count) {
    uint32_t order[MOST_NODES];
    random_order(random, order, count);
    for (uint32_t i = 0; i < count; i++) {
        assert_false(bpsr_assembly_is_complete(&assembly));
        REQUIRE_OK(admit(applications[order[i]]));
    }
    assert_true(bpsr_assembly_is_complete(&assembly));
    REQUIRE_OK(bpsr_assembly_seat(&assembly, seats, machine_of, &fault));
    for (uint32_t i = 0; i < count; i++)
        assert_ptr_equal(seats[order[i]], &applicants[i]);
}

static void test_given_ranks_stand_however_they_are_spread(void **state) {
    (void)state;
    struct random random = random_stream(0);
    struct bpsr_application applications[MOST_NODES] = {{0}};
    for (int round = 0; round < 300; round++) {
        uint32_t size = 1 + random_below(&random, 20);
        for (uint32_t i = 0; i < size; i++)
            applications[i] = ranked(i, size, random_below(&random, MOST_MACHINES));
        begin(BPSR_UNSET, 0);
        assemble(&random, applications, size);
        uint32_t machines = 0;
        for (uint32_t rank = 0; rank < size; rank++) {
            uint32_t before = 0, beside = 0;
            for (uint32_t other = 0; other < size; other++) {
                bool together = applications[other].machine.low == applications[rank].machine.low;
                assert_int_equal(machine_of[other] == machine_of[rank], together);
                before += together && other < rank;
                beside += together;
            }
            assert_int_equal(seats[rank]->local_rank, before);
            assert_int_equal(seats[rank]->local_size, beside);
            if (before == 0)
                assert_int_equal(machine_of[rank], machines++);
        }
    }
}

static void test_ranks_count_through_machines_of_different_sizes(void **state) {
    (void)state;
    struct random random = random_stream(1);
    struct bpsr_application applications[MOST_NODES] = {{0}};
    for (int round = 0; round < 300; round++) {
        uint32_t machines = 1 + random_below(&random, MOST_MACHINES), size = 0;
        for (uint32_t machine = 0; machine < machines; machine++) {
            uint32_t local_size = 1 + random_below(&random, 4);
            for (uint32_t local_rank = 0; local_rank < local_size; local_rank++) {
                applications[size] = placed(machine, local_rank, local_size);
                applications[size++].machine_count = (int32_t)machines;
            }
        }
        begin(round % 2 ? (int32_t)machines : BPSR_UNSET, BPSR_UNSET);
        assemble(&random, applications, size);
        for (uint32_t rank = 0; rank < size; rank++) {
            assert_int_equal(machine_of[rank], applications[rank].machine_id);
            assert_int_equal(seats[rank]->local_rank, applications[rank].local_rank);
            assert_int_equal(seats[rank]->local_size, applications[rank].local_size);
        }
    }
}

static void test_machines_without_an_id_take_the_free_ones(void **state) {
    (void)state;
    begin(3, 0);
    for (uint32_t machine = 7; machine <= 8; machine++) {
        struct bpsr_application application = placed(machine, 0, 1);
        application.machine_id = BPSR_UNSET;
        REQUIRE_OK(admit(application));
    }
    REQUIRE_OK(admit(placed(1, 0, 1)));
    REQUIRE_OK(bpsr_assembly_seat(&assembly, seats, machine_of, &fault));
    assert_ptr_equal(seats[0], &applicants[0]);
    assert_ptr_equal(seats[2], &applicants[1]);
    assert_ptr_equal(seats[1], &applicants[2]);
}

static void clash(int32_t machines, struct bpsr_application a, struct bpsr_application b,
                  const char *cause) {
    begin(machines, BPSR_UNSET);
    REQUIRE_OK(admit(a));
    REQUIRE_STATUS(admit(b), BPSR_ERR_CONFIG);
    REQUIRE_MENTION(fault.text, cause);
    REQUIRE_MENTION(fault.text, "host1");
}

static void test_disagreements_name_the_cause_and_the_node(void **state) {
    (void)state;
    clash(BPSR_UNSET, ranked(0, 2, 0), ranked(0, 2, 1), "rank 0");
    clash(BPSR_UNSET, ranked(0, 2, 0), ranked(1, 3, 1), "number of ranks");
    clash(2, ranked(0, 2, 0), placed(1, 0, 1), "was given a rank");
    clash(2, placed(0, 0, 1), placed(0, 0, 1), "DMLC_WORKER_ID 0");
    clash(2, placed(0, 0, 1), placed(2, 0, 1), "DMLC_WORKER_ID 2");
    clash(2, placed(0, 0, 2), placed(0, 1, 3), "BYTEPS_LOCAL_SIZE");

    struct bpsr_application a = placed(0, 0, 1), b = placed(1, 0, 1);
    b.machine_id = BPSR_UNSET;
    clash(1, a, b, "one too many");
    b.machine_count = 3;
    clash(2, a, b, "DMLC_NUM_WORKER");
    b = placed(1, 0, 1);
    a.server_count = a.partition_bytes = 1;
    b.partition_bytes = 2;
    clash(2, a, b, "BYTEPS_PARTITION_BYTES");
    b.server_count = 2;
    clash(2, a, b, "DMLC_NUM_SERVER");

    begin(BPSR_UNSET, BPSR_UNSET);
    REQUIRE_STATUS(admit(a), BPSR_ERR_CONFIG);
    REQUIRE_MENTION(fault.text, "DMLC_NUM_WORKER");

    begin(BPSR_UNSET, BPSR_UNSET);
    REQUIRE_OK(admit(ranked(1, 1, 0)));
    REQUIRE_STATUS(bpsr_assembly_seat(&assembly, seats, machine_of, &fault), BPSR_ERR_CONFIG);
}

static const char *missing(void) {
    static char text[256];
    text[0] = '\0';
    bpsr_assembly_append_missing(&assembly, text, sizeof text);
    return text;
}

static void test_the_missing_are_named(void **state) {
    (void)state;
    begin(BPSR_UNSET, 2);
    REQUIRE_MENTION(missing(), "all the workers");
    REQUIRE_OK(admit(ranked(0, 4, 0)));
    REQUIRE_OK(admit(ranked(2, 4, 0)));
    REQUIRE_MENTION(missing(), "ranks 1, 3");

    begin(3, 0);
    REQUIRE_OK(admit(placed(0, 0, 2)));
    REQUIRE_OK(admit(placed(1, 0, 1)));
    REQUIRE_MENTION(missing(), "workers 0, 2");
}

static void test_a_node_that_disagrees_settles_nothing(void **state) {
    (void)state;
    begin(2, BPSR_UNSET);
    struct bpsr_application odd = silent(BPSR_ROLE_SERVER);
    odd.server_count = 5;
    odd.asynchronous = 1;
    REQUIRE_STATUS(bpsr_terms_agree(&assembly.terms, &odd, "host9", &fault), BPSR_ERR_CONFIG);
    assert_int_equal(assembly.terms.server_count.value, BPSR_UNSET);
}

static void test_a_job_takes_no_more_workers_than_its_size(void **state) {
    (void)state;
    begin(BPSR_UNSET, BPSR_UNSET);
    struct bpsr_application unranked = silent(BPSR_ROLE_WORKER);
    unranked.size = 1;
    REQUIRE_OK(admit(unranked));
    REQUIRE_STATUS(admit(unranked), BPSR_ERR_CONFIG);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_given_ranks_stand_however_they_are_spread),
        cmocka_unit_test(test_ranks_count_through_machines_of_different_sizes),
        cmocka_unit_test(test_machines_without_an_id_take_the_free_ones),
        cmocka_unit_test(test_disagreements_name_the_cause_and_the_node),
        cmocka_unit_test(test_the_missing_are_named),
        cmocka_unit_test(test_a_node_that_disagrees_settles_nothing),
        cmocka_unit_test(test_a_job_takes_no_more_workers_than_its_size),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
