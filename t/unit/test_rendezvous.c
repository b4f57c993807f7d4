/* Joining by introductions and invitations, and reading settings back, through the public API. */
#include "cluster.h"

#include "worker/session/invitation.h"
#include "worker/session/job.h"

enum {
    SIZE = 3
};

struct meeting {
    bpsr_rendezvous *ranks[SIZE];
    bpsr_job *jobs[SIZE];
    uint8_t introductions[SIZE][BPSR_RENDEZVOUS_BYTES], invitations[SIZE][BPSR_RENDEZVOUS_BYTES];
};

/* The last rank has a setting of its own. */
static void introduce(struct meeting *meeting, const char *common, const char *last) {
    *meeting = (struct meeting){0};
    for (int rank = 0; rank < SIZE; rank++) {
        const char *own = rank == SIZE - 1 && last != NULL ? last : common;
        REQUIRE_OK(bpsr_rendezvous_create(
            &meeting->ranks[rank],
            BPSR_CONFIG(.rank = rank, .size = SIZE, .ignore_environment = 1,
                        .settings = STRINGS("BPSR_LOG_LEVEL=fatal", "BPSR_CORES=1", own)),
            NULL, meeting->introductions[rank]));
    }
}

static int host(struct meeting *meeting) {
    return bpsr_rendezvous_host(meeting->ranks[0], &meeting->jobs[0], meeting->introductions,
                                meeting->invitations);
}

static int join(struct meeting *meeting, int rank) {
    return bpsr_rendezvous_join(meeting->ranks[rank], &meeting->jobs[rank],
                                meeting->invitations[rank]);
}

static void sum(void *context, uint32_t rank) {
    bpsr_job *job = ((struct meeting *)context)->jobs[rank];
    uint32_t *tensor = tensor_new(1, rank, 100);
    bpsr_op *op;
    REQUIRE_OK(bpsr_init_wait(job, PATIENCE_MS));
    REQUIRE(bpsr_rank(job) == (int)rank && bpsr_local_size(job) == SIZE);
    REQUIRE_OK(sum_in_place(job, tensor, 100, NULL, &op));
    REQUIRE_OK(finish(op));
    tensor_check_sum(tensor, 1, SIZE, 100);
    free(tensor);
}

static void join_and_sum(struct meeting *meeting) {
    for (int rank = 1; rank < SIZE; rank++)
        REQUIRE_OK(join(meeting, rank));
    in_threads(SIZE, sum, meeting);
}

static void leave(void *context, uint32_t rank) {
    struct meeting *meeting = context;
    bpsr_rendezvous_destroy(meeting->ranks[rank]);
    bpsr_shutdown(meeting->jobs[rank]);
}

static bool messages_hold(const struct meeting *meeting, const void *bytes, size_t length) {
    return memmem(meeting->introductions, sizeof meeting->introductions, bytes, length) != NULL ||
           memmem(meeting->invitations, sizeof meeting->invitations, bytes, length) != NULL;
}

static void test_each_job_gets_a_name_and_a_secret_that_no_message_shows(void **state) {
    struct meeting meetings[2];
    (void)state;
    for (int i = 0; i < 2; i++) {
        introduce(&meetings[i], NULL, NULL);
        REQUIRE_OK(host(&meetings[i]));
    }
    for (int i = 0; i < 2; i++) {
        join_and_sum(&meetings[i]);
        const char *text = meetings[i].jobs[0]->context.settings.launch_token;
        uint8_t secret[BPSR_SEALING_BYTES];
        assert_int_equal(strlen(text), 2 * sizeof secret);
        assert_string_equal(text, meetings[i].jobs[SIZE - 1]->context.settings.launch_token);
        for (size_t j = 0; j < sizeof secret; j++)
            secret[j] = (uint8_t)strtoul((char[]){text[2 * j], text[2 * j + 1], 0}, NULL, 16);
        assert_false(messages_hold(&meetings[i], secret, 8) ||
                     messages_hold(&meetings[i], text, 16));
    }
    const struct bpsr_settings *a = &meetings[0].jobs[1]->context.settings;
    const struct bpsr_settings *b = &meetings[1].jobs[1]->context.settings;
    assert_string_not_equal(a->launch_token, b->launch_token);
    assert_string_not_equal(a->job_nonce, b->job_nonce);
    for (int i = 0; i < 2; i++)
        in_threads(SIZE, leave, &meetings[i]);
}

static void test_an_invitation_neither_shows_nor_replaces_a_given_secret(void **state) {
    static const char *const givens[] = {"BPSR_TOKEN=of the user", "BPSR_LAUNCH_TOKEN=of the user"};
    (void)state;
    for (size_t i = 0; i < BPSR_COUNT(givens); i++) {
        struct meeting meeting;
        struct bpsr_invitation invitation;
        struct bpsr_fault fault;
        introduce(&meeting, givens[i], NULL);
        REQUIRE_OK(host(&meeting));
        assert_false(messages_hold(&meeting, "of the user", strlen("of the user")));
        REQUIRE_OK(bpsr_invitation_read(&invitation, meeting.invitations[1], &fault));
        assert_false(invitation.has_secret);
        invitation.has_secret = 1;
        memset(invitation.host_key, 9, sizeof invitation.host_key);
        bpsr_invitation_write(meeting.invitations[1], &invitation);
        join_and_sum(&meeting);
        in_threads(SIZE, leave, &meeting);
    }
}

/* As where the job spans machines. Such a rank encrypts, and starts reactors for that. */
static void test_a_rank_beside_a_scheduler_that_listens_everywhere_dials_loopback(void **state) {
    struct meeting meeting;
    struct bpsr_invitation invitation;
    struct bpsr_fault fault;
    (void)state;
    introduce(&meeting, NULL, NULL);
    REQUIRE_OK(host(&meeting));
    REQUIRE_OK(bpsr_invitation_read(&invitation, meeting.invitations[1], &fault));
    invitation.scheduler.host[0] = '\0';
    bpsr_invitation_write(meeting.invitations[1], &invitation);
    join_and_sum(&meeting);
    assert_true(meeting.jobs[1]->identity.listens_everywhere);
    in_threads(SIZE, leave, &meeting);
}

static void check_all_refuse(struct meeting *meeting, int status, const char *cause) {
    for (int rank = 0; rank < SIZE; rank++) {
        REQUIRE_STATUS(rank == 0 ? host(meeting) : join(meeting, rank), status);
        REQUIRE_MENTION(bpsr_error(), cause);
        assert_null(meeting->jobs[rank]);
    }
    in_threads(SIZE, leave, meeting);
}

static void test_what_stops_rank_0_stops_every_rank_with_its_cause(void **state) {
    struct meeting meeting;
    (void)state;
    introduce(&meeting, NULL, "BPSR_TOKEN=x");
    check_all_refuse(&meeting, BPSR_ERR_CONFIG, "rank 2 was*token*rank 0");
    introduce(&meeting, NULL, "BPSR_ENCRYPT=0");
    check_all_refuse(&meeting, BPSR_ERR_CONFIG, "BPSR_ENCRYPT=1*rank 2*BPSR_ENCRYPT=0");
    introduce(&meeting, NULL, "BPSR_OPEN=1");
    check_all_refuse(&meeting, BPSR_ERR_CONFIG, "BPSR_OPEN=0*rank 2*BPSR_OPEN=1");
    introduce(&meeting, "DMLC_PS_ROOT_URI=127.0.0.1", "DMLC_WORKER_ID=1");
    check_all_refuse(&meeting, BPSR_ERR_CONFIG, "rank 0*not*rank 2");
    introduce(&meeting, "BPSR_MIN_SIZE=1", NULL);
    check_all_refuse(&meeting, BPSR_ERR_CONFIG, "BPSR_MIN_SIZE");
    introduce(&meeting, NULL, NULL);
    memcpy(meeting.introductions[1], meeting.introductions[2], BPSR_RENDEZVOUS_BYTES);
    check_all_refuse(&meeting, BPSR_ERR_PROTOCOL, "the introduction of rank 1");
    introduce(&meeting, NULL, NULL);
    meeting.introductions[2][8] = 99;
    check_all_refuse(&meeting, BPSR_ERR_CONFIG, "rank 2 speaks version 99");
}

static void test_wrong_calls_and_messages_are_refused(void **state) {
    struct meeting meeting;
    bpsr_rendezvous *other;
    bpsr_job *job;
    (void)state;
    introduce(&meeting, NULL, NULL);
    uint8_t *message = meeting.introductions[0];
    REQUIRE_STATUS(bpsr_rendezvous_create(&other, NULL, NULL, message), BPSR_ERR_CONFIG);
    REQUIRE_STATUS(bpsr_rendezvous_create(&other, BPSR_CONFIG(.size = 1), NULL, NULL),
                   BPSR_ERR_ARGUMENT);
    REQUIRE_STATUS(bpsr_rendezvous_join(other, &job, message), BPSR_ERR_ARGUMENT);
    REQUIRE_STATUS(bpsr_rendezvous_join(meeting.ranks[0], &job, message), BPSR_ERR_ARGUMENT);
    REQUIRE_OK(host(&meeting));
    REQUIRE_STATUS(bpsr_rendezvous_host(meeting.ranks[0], &job, message, message),
                   BPSR_ERR_ARGUMENT);
    REQUIRE_STATUS(bpsr_rendezvous_join(meeting.ranks[1], &job, meeting.invitations[2]),
                   BPSR_ERR_PROTOCOL);
    REQUIRE_STATUS(bpsr_rendezvous_join(meeting.ranks[2], &job, message), BPSR_ERR_PROTOCOL);

    /* These are only read, so that nothing is dialled. */
    struct random random = random_stream(1);
    struct bpsr_invitation invitation;
    struct bpsr_introduction introduction;
    struct bpsr_fault fault;
    for (int i = 0; i < 20000; i++) {
        memcpy(message, i % 2 ? meeting.invitations[1] : meeting.introductions[1],
               BPSR_RENDEZVOUS_BYTES);
        random_fill(&random, message + random_below(&random, 200), 1 + random_below(&random, 4));
        if (bpsr_invitation_read(&invitation, message, &fault) == 0)
            REQUIRE(invitation.candidates.count <= BPSR_MOST_ADDRESSES);
        else
            REQUIRE(fault.status <= BPSR_ERR_ARGUMENT);
        if (bpsr_introduction_read(&introduction, message, 1, &fault) == 0)
            REQUIRE(introduction.rank == 1 && introduction.store.count <= BPSR_MOST_ADDRESSES);
    }
    in_threads(SIZE, leave, &meeting);
}

static void test_a_setting_has_one_form_however_it_is_spelt(void **state) {
    static const char *const cases[][3] = {
        {"BYTEPS_ENABLE_ASYNC", "'Off'\r", "0"}, {"BYTEPS_ENABLE_ASYNC", "\"\"", "auto"},
        {"BPSR_COMPRESSION", "\r", "none"},      {"BPSR_COMPRESSION", " \"fp16\" ", "fp16"},
        {"DMLC_ROLE", "Server ", "server"},      {"BPSR_JOIN_TIMEOUT", "2min", "120"},
        {"BYTEPS_JOB_ID", "alias", "alias"},     {"BPSR_TOKEN", "secret", "(hidden)"},
    };
    char text[BPSR_SETTING_BYTES];
    (void)state;
    setenv("BPSR_STALENESS", "many", 1);
    setenv("DMLC_PS_ROOT_PORT", "many", 1);
    for (size_t i = 0; i < BPSR_COUNT(cases); i++) {
        setenv(cases[i][0], cases[i][1], 1);
        REQUIRE_OK(bpsr_get_setting(NULL, cases[i][0], text));
        assert_string_equal(text, cases[i][2]);
        unsetenv(cases[i][0]);
    }
    REQUIRE_STATUS(bpsr_get_setting(NULL, "BPSR_STALENESS", text), BPSR_ERR_CONFIG);
    REQUIRE_MENTION(bpsr_error(), "BPSR_STALENESS is \"many\"");
    REQUIRE_STATUS(bpsr_get_setting(NULL, "PATH", text), BPSR_ERR_ARGUMENT);
    REQUIRE_STATUS(bpsr_get_setting(NULL, NULL, text), BPSR_ERR_ARGUMENT);

    bpsr_job *job;
    REQUIRE_OK(bpsr_init(
        &job, BPSR_CONFIG(.size = 1, .ignore_environment = 1,
                          .settings = STRINGS("BPSR_STALENESS= +07", "BPSR_LOG_LEVEL=fatal"))));
    REQUIRE_OK(bpsr_get_setting(job, "BPSR_STALENESS", text));
    assert_string_equal(text, "7");
    REQUIRE_OK(bpsr_shutdown(job));
    unsetenv("BPSR_STALENESS");
    unsetenv("DMLC_PS_ROOT_PORT");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_setting_has_one_form_however_it_is_spelt),
        cmocka_unit_test(test_each_job_gets_a_name_and_a_secret_that_no_message_shows),
        cmocka_unit_test(test_an_invitation_neither_shows_nor_replaces_a_given_secret),
        cmocka_unit_test(test_a_rank_beside_a_scheduler_that_listens_everywhere_dials_loopback),
        cmocka_unit_test(test_what_stops_rank_0_stops_every_rank_with_its_cause),
        cmocka_unit_test(test_wrong_calls_and_messages_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
