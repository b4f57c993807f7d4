/* Finding the job from launchers' variables. Nothing here opens a socket. */
#include "support.h"

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "worker/session/identity.h"

static struct bpsr_fault fault;

/* words is "NAME=value NAME=value ...". */
static int try_to_find(struct bpsr_identity *identity, const bpsr_config *config,
                       const char *words) {
    char copy[1024], *rest = copy;
    const char *environment[32] = {0};
    bpsr_text_copy(copy, sizeof copy, words);
    for (size_t i = 0; rest != NULL; i++)
        environment[i] = strsep(&rest, " ");
    struct bpsr_settings settings;
    REQUIRE_OK(bpsr_settings_load(&settings, environment, NULL, &fault));
    return bpsr_identity_find(identity, config, &settings, &fault);
}

static struct bpsr_identity find_with(const bpsr_config *config, const char *format, ...)
    BPSR_PRINTF(2, 3);

static struct bpsr_identity find_with(const bpsr_config *config, const char *format, ...) {
    char words[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(words, sizeof words, format, arguments);
    va_end(arguments);
    struct bpsr_identity identity;
    if (try_to_find(&identity, config, words) != 0)
        give_up(__FILE__, __LINE__, "with %s: %s", words, fault.text);
    bpsr_master_locate(&identity.application.name.master, &(struct bpsr_lookup){0});
    return identity;
}

static const bpsr_config defaults = BPSR_CONFIG_INIT;

#define FIND(...) find_with(&defaults, __VA_ARGS__)

static void refuses(const bpsr_config *config, const char *words, const char *cause) {
    struct bpsr_identity identity;
    REQUIRE_STATUS(try_to_find(&identity, config, words), BPSR_ERR_CONFIG);
    REQUIRE_MENTION(fault.text, cause);
}

static bool is_local(struct bpsr_identity identity) {
    return identity.scheduler_is_embedded && bpsr_endpoint_is_abstract(&identity.scheduler);
}

static bool meet(struct bpsr_identity a, struct bpsr_identity b) {
    return bpsr_job_names_match(&a.application.name, &b.application.name, true) &&
           strcmp(a.scheduler.host, b.scheduler.host) == 0 && a.scheduler.port == b.scheduler.port;
}

static void test_the_first_launcher_in_the_order_gives_the_rank(void **state) {
    (void)state;
    enum {
        CALLER,
        BYTEPS,
        TORCHRUN,
        WORKER_ID,
        OPEN_MPI,
        PMI,
        SLURM,
        SOURCES
    };
    static const char *const words[SOURCES] = {
        [CALLER] = "",
        [BYTEPS] = " DMLC_WORKER_ID=1 BYTEPS_LOCAL_RANK=1 BYTEPS_LOCAL_SIZE=2",
        [TORCHRUN] = " RANK=2 WORLD_SIZE=10",
        [WORKER_ID] = " DMLC_WORKER_ID=1",
        [OPEN_MPI] = " OMPI_COMM_WORLD_RANK=4 OMPI_COMM_WORLD_SIZE=10",
        [PMI] = " PMI_RANK=5 PMI_SIZE=10",
        [SLURM] = " SLURM_PROCID=6 SLURM_STEP_NUM_TASKS=10",
    };
    for (unsigned present = 1; present < 1 << SOURCES; present++) {
        char all[512] = "DMLC_PS_ROOT_URI=scheduler";
        for (int source = 0; source < SOURCES; source++)
            bpsr_text_append(all, sizeof all, "%s", present >> source & 1 ? words[source] : "");
        int first = __builtin_ctz(present);
        struct bpsr_application application =
            find_with(BPSR_CONFIG(.size = first == CALLER ? 10 : 0), "%s", all).application;
        bool counted = first == BYTEPS || first == WORKER_ID;
        assert_int_equal(application.rank, counted ? BPSR_UNSET : first);
        assert_int_equal(application.size, counted ? BPSR_UNSET : 10);
        assert_true(!counted ||
                    (application.machine_id == 1 && application.local_rank == (first == BYTEPS)));
    }
}

static void test_a_process_with_no_launcher_is_a_job_of_its_own(void **state) {
    (void)state;
    const char *const *cases = STRINGS("HOME=/", "SLURM_PROCID=0 SLURM_JOB_ID=7 SLURM_NTASKS=4",
                                       "RANK=-1 LOCAL_RANK=-1", "RANK=0 WORLD_SIZE=1");
    for (; *cases != NULL; cases++) {
        struct bpsr_identity identity = FIND("%s", *cases);
        assert_true(is_local(identity) && identity.hosts_scheduler);
        assert_false(meet(identity, FIND("%s", *cases)));
    }
}

static void test_the_ranks_of_one_machine_meet_without_a_port(void **state) {
    (void)state;
    static const char *const launchers[][2] = {
        {"WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 MASTER_ADDR=a RANK", "MASTER_PORT"},
        {"OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2 OMPI_COMM_WORLD_RANK",
         "PMIX_NAMESPACE"},
        {"PMI_SIZE=2 MPI_LOCALNRANKS=2 PMI_RANK", "PMI_JOBID"},
        {"SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=1 SLURM_PROCID", "SLURM_STEP_ID"},
        {"BYTEPS_LOCAL_SIZE=2 BYTEPS_LOCAL_RANK", "BPSR_LAUNCH_ID"},
        {"DMLC_PS_ROOT_URI=a DMLC_NUM_WORKER=1 BYTEPS_LOCAL_SIZE=2 BYTEPS_LOCAL_RANK",
         "BPSR_JOB_ID"},
    };
    for (size_t i = 0; i < BPSR_COUNT(launchers); i++) {
        const char *rank = launchers[i][0], *job = launchers[i][1];
        struct bpsr_identity first = FIND("%s=0 %s=1", rank, job);
        struct bpsr_identity second = FIND("%s=1 %s=1", rank, job);
        assert_true(is_local(first) && meet(first, second));
        assert_true(first.hosts_scheduler && !second.hosts_scheduler);
        assert_true(bpsr_id_equal(first.application.machine, second.application.machine));
        assert_string_not_equal(first.scheduler.host, FIND("%s=0 %s=2", rank, job).scheduler.host);
    }
}

static void test_a_root_uri_means_a_daemon(void **state) {
    (void)state;
    struct bpsr_identity identity = FIND("DMLC_PS_ROOT_URI=a DMLC_NUM_WORKER=2 DMLC_WORKER_ID=0");
    assert_false(identity.scheduler_is_embedded || identity.hosts_scheduler);
    assert_string_equal(bpsr_endpoint_text(&identity.scheduler).text, "a:9000");
    identity = FIND("DMLC_PS_ROOT_URI=::1 DMLC_NUM_WORKER=1 BYTEPS_FORCE_DISTRIBUTED=1");
    assert_false(identity.scheduler_is_embedded);
    assert_string_equal(bpsr_endpoint_text(&identity.scheduler).text, "[::1]:9000");
}

static void test_rank_0_hosts_clear_of_torchs_ports(void **state) {
    (void)state;
    const char *torchrun = "WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 MASTER_ADDR=head";
    struct random random = random_stream(0);
    for (int round = 0; round < 100; round++) {
        int port = 1024 + (int)random_below(&random, 64000);
        struct bpsr_identity first = FIND("%s RANK=0 MASTER_PORT=%d", torchrun, port);
        struct bpsr_identity last = FIND("%s RANK=3 MASTER_PORT=%d", torchrun, port);
        struct bpsr_identity next = FIND("%s RANK=0 MASTER_PORT=%d", torchrun, port + 1);
        assert_true(meet(first, last) && first.hosts_scheduler && !last.hosts_scheduler);
        assert_string_equal(first.scheduler.host, "head");
        assert_in_range(first.scheduler.port, 1024, 32767);
        assert_true(abs(first.scheduler.port - port) > 10);
        assert_int_not_equal(first.scheduler.port, next.scheduler.port);
        assert_false(bpsr_job_names_match(&first.application.name, &next.application.name, false));
    }
    assert_int_equal(FIND("%s RANK=1 BPSR_PORT=4321", torchrun).scheduler.port, 4321);
}

static void test_a_slurm_step_meets_at_its_first_host(void **state) {
    (void)state;
    static const char *const lists[][2] = {{"a", "a"},
                                           {"a,b", "a"},
                                           {"gpu[07-09,12],login", "gpu07"},
                                           {"gpu[3,5]", "gpu3"},
                                           {"r[1-2]n[01-04]-ib", "r1n01-ib"}};
    const char *step = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2";
    for (size_t i = 0; i < BPSR_COUNT(lists); i++)
        assert_string_equal(FIND("%s SLURM_STEP_NODELIST=%s", step, lists[i][0]).scheduler.host,
                            lists[i][1]);
    assert_int_not_equal(FIND("%s SLURM_STEP_NODELIST=a SLURM_STEP_ID=0", step).scheduler.port,
                         FIND("%s SLURM_STEP_NODELIST=a SLURM_STEP_ID=1", step).scheduler.port);
}

static void test_the_callers_address_beats_the_environment(void **state) {
    (void)state;
    bpsr_config *config = BPSR_CONFIG(.size = 2, .address = "[2001:db8::1]:77");
    struct bpsr_identity identity = find_with(config, "DMLC_PS_ROOT_URI=a RANK=1 WORLD_SIZE=2");
    assert_string_equal(bpsr_endpoint_text(&identity.scheduler).text, config->address);
    assert_true(identity.hosts_scheduler);
    config->external_scheduler = 1;
    identity = find_with(config, "HOME=/");
    assert_false(identity.scheduler_is_embedded || identity.hosts_scheduler);
}

static void test_contradictions_name_the_variable(void **state) {
    (void)state;
    refuses(&defaults, "RANK=2 WORLD_SIZE=2", "WORLD_SIZE");
    refuses(&defaults, "RANK=0", "WORLD_SIZE");
    refuses(&defaults, "RANK=0 WORLD_SIZE=100000", "WORLD_SIZE");
    refuses(&defaults, "RANK=0 WORLD_SIZE=2", "MASTER_ADDR");
    refuses(&defaults, "BYTEPS_LOCAL_SIZE=2", "BYTEPS_LOCAL_RANK");
    refuses(&defaults, "BYTEPS_LOCAL_RANK=1", "BYTEPS_LOCAL_SIZE");
    refuses(&defaults, "DMLC_WORKER_ID=2 DMLC_NUM_WORKER=2", "DMLC_WORKER_ID");
    refuses(&defaults, "DMLC_NUM_WORKER=2 MASTER_ADDR=a", "DMLC_WORKER_ID");
    refuses(BPSR_CONFIG(.rank = -1, .size = 2), "", "bpsr_config.rank");
    refuses(BPSR_CONFIG(.size = -2), "", "bpsr_config.size");
    refuses(BPSR_CONFIG(.size = 2, .address = "a:b"), "", "bpsr_config.address");
    refuses(BPSR_CONFIG(.size = 2, .external_scheduler = 1), "", "address");
}

#define DAEMON "DMLC_PS_ROOT_URI=a "
#define MPI_4 " OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 PMIX_RANK=3"
#define STEP_2 " SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2"
#define STEP_1 " SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"

static void test_each_launcher_gives_a_place_and_a_name(void **state) {
    (void)state;
    static const char *const launchers[][3] = {
        {"RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"},
        {"RANK", "WORLD_SIZE", "MASTER_ADDR"},
        {"HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_GLOO_RENDEZVOUS_PORT"},
        {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_MCA_ess_base_jobid"},
        {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "PMI_JOBID"},
        {"PMI_RANK", "PMI_SIZE", "PALS_APID"},
        {"JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "PMIX_NAMESPACE"},
        {"FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_JOB_ID"},
        {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_RESTART_COUNT"},
        {"PALS_RANKID", "WORLD_SIZE", "PALS_APID"},
        {"PMIX_RANK", "WORLD_SIZE", "PMIX_NAMESPACE"},
    };
    for (size_t i = 0; i < BPSR_COUNT(launchers); i++) {
        const char *rank = launchers[i][0], *size = launchers[i][1], *name = launchers[i][2];
        struct bpsr_identity one = FIND(DAEMON "%s=1 %s=3 %s=7", rank, size, name);
        assert_true(one.application.rank == 1 && one.application.size == 3);
        REQUIRE_MENTION(one.application.source, rank);
        REQUIRE_MENTION(bpsr_job_label(&one.application.name).text, "=7");
        assert_true(meet(one, FIND(DAEMON "%s=0 %s=3 %s=7", rank, size, name)));
        assert_false(meet(one, FIND(DAEMON "%s=0 %s=3 %s=8", rank, size, name)));
        assert_false(meet(one, FIND(DAEMON "%s=0 %s=3 %s=7 BPSR_JOB_ID=x", rank, size, name)));
    }
}

static void test_launchers_nest(void **state) {
    (void)state;
    static const struct {
        const char *words;
        int rank, size;
    } cases[] = {
        {"RANK=5 WORLD_SIZE=7 TORCHELASTIC_RUN_ID=none" STEP_2, 5, 7},
        {"RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2" MPI_4, 5, 8},
        {"RANK=5 WORLD_SIZE=8 LOCAL_RANK=1" STEP_2, 5, 8},
        {"RANK=2 WORLD_SIZE=3" STEP_1, 2, 3},
        {"HOME=/" MPI_4 STEP_2, 3, 4},
        {"PMI_RANK=2 PMI_SIZE=5" STEP_2, 2, 5},
        {"DMLC_NUM_WORKER=2" STEP_1, BPSR_UNSET, BPSR_UNSET},
        {"SLURM_PTY_PORT=1" STEP_1, BPSR_UNSET, BPSR_UNSET},
        {"DMLC_NUM_WORKER=3 DMLC_WORKER_ID=2" MPI_4, BPSR_UNSET, BPSR_UNSET},
    };
    for (size_t i = 0; i < BPSR_COUNT(cases); i++) {
        struct bpsr_identity identity = FIND(DAEMON "%s", cases[i].words);
        assert_true(identity.application.rank == cases[i].rank &&
                    identity.application.size == cases[i].size);
        assert_false(identity.scheduler_is_embedded);
    }
    struct bpsr_application application =
        FIND(DAEMON "DMLC_NUM_WORKER=4 BPSR_LAUNCH_ID=x BYTEPS_LOCAL_RANK=1 "
                    "BYTEPS_LOCAL_SIZE=2 PMIX_NAMESPACE=9" MPI_4)
            .application;
    assert_true(application.size == BPSR_UNSET && application.machine_id == 3 &&
                application.local_rank == 1);
    assert_string_equal(bpsr_job_name_text(&application.name).text, "PMIX_NAMESPACE=9");
}

static void test_a_name_holds_only_what_all_ranks_share(void **state) {
    (void)state;
    const char *torchrun = DAEMON "WORLD_SIZE=2 TORCHELASTIC_RUN_ID=x TORCHELASTIC_RESTART_COUNT";
    assert_true(meet(FIND("%s=0 RANK=0 SLURM_JOB_ID=1" STEP_2, torchrun),
                     FIND("%s=1 RANK=1 SLURM_JOB_ID=2" STEP_1, torchrun)));
    assert_false(meet(FIND("%s=0 RANK=0 LOCAL_WORLD_SIZE=2", torchrun),
                      FIND("%s=1 RANK=1 LOCAL_WORLD_SIZE=2", torchrun)));
    struct bpsr_identity byteps = FIND(DAEMON "DMLC_NUM_WORKER=2 SLURM_JOB_ID=1" STEP_1);
    assert_true(bpsr_job_name_is_empty(&byteps.application.name));
    assert_false(meet(FIND(DAEMON "BPSR_JOB_ID=%0200d", 1), FIND(DAEMON "BPSR_JOB_ID=%0200d", 2)));
}

/* As a rank on the machine with the address own sees it. */
static struct bpsr_job_name mastered(const char *spelling, const char *address, const char *own) {
    struct bpsr_job_name name = {.master = {.machine = bpsr_id_of_text(own), .address_count = 2}};
    struct bpsr_lookup lookup = {0};
    const char *interfaces[] = {own, "172.17.0.1"};
    for (size_t i = 0; i < BPSR_COUNT(interfaces); i++) {
        REQUIRE(bpsr_address_parse(lookup.addresses, interfaces[i], 0));
        name.master.addresses[i] = bpsr_ip_of((struct sockaddr *)&lookup.addresses->storage);
    }
    bpsr_text_copy(name.master.endpoint.host, BPSR_TEXT_BYTES, spelling);
    lookup.count = bpsr_address_parse(lookup.addresses, address, 0);
    bpsr_master_locate(&name.master, &lookup);
    return name;
}

static bool alike(struct bpsr_job_name a, struct bpsr_job_name b, bool expects_others) {
    bool match = bpsr_job_names_match(&a, &b, expects_others);
    REQUIRE(match == bpsr_job_names_match(&b, &a, expects_others));
    return match;
}

static void test_masters_are_compared_by_what_they_resolve_to(void **state) {
    (void)state;
    const char *one = "192.0.2.1", *two = "192.0.2.2", *three = "192.0.2.3";
    struct bpsr_job_name master = mastered("localhost", "::1", one);
    assert_true(alike(master, mastered("head", one, two), true));
    assert_true(alike(master, mastered("head", "127.0.1.1", one), true));
    assert_true(alike(mastered(one, one, three), mastered("head.example", one, two), true));
    assert_true(alike(mastered("HEAD", "", three), mastered("head", one, two), true));
    assert_false(alike(mastered("head.example", "", three), mastered("head", one, two), false));
    assert_false(alike(master, mastered("head", three, two), false));
    assert_false(alike(mastered("head", one, two), mastered("head", three, two), true));
    assert_false(alike(master, mastered("localhost", "::1", two), true));
    assert_true(alike(master, mastered("localhost", "::1", two), false));
    master.master.has_all_ranks = true;
    assert_false(alike(master, mastered("localhost", "::1", two), false));
}

static bool is_named_after(int proxy, int fd) {
    char name[32];
    snprintf(name, sizeof name, "PMI server %d", proxy);
    struct bpsr_identity identity =
        FIND("PMI_RANK=0 PMI_SIZE=2 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2 PMI_FD=%d", fd);
    return strcmp(identity.application.name.launch.text, proxy != 0 ? name : "") == 0;
}

/* A wrapper closes the socket and keeps the variable, whose number then goes to any other. */
static void test_hydras_socket_names_a_job_only_if_an_ancestor_made_it(void **state) {
    (void)state;
    int pair[2], status;
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
    REQUIRE(is_named_after(0, pair[0]));
    pid_t child = fork();
    if (child == 0)
        _exit(!is_named_after(getppid(), pair[0]));
    REQUIRE(waitpid(child, &status, 0) == child && status == 0);
    close(pair[0]);
    close(pair[1]);
}

static void test_no_rank_trains_alone_by_mistake(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"RANK=0 WORLD_SIZE=1" MPI_4, "WORLD_SIZE*1*OMPI_COMM_WORLD_SIZE*4"},
        {"RANK=0 WORLD_SIZE=3" MPI_4, "WORLD_SIZE*3*OMPI_COMM_WORLD_SIZE*4"},
        {"RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=x" STEP_2, "but SLURM_STEP_NUM_TASKS is 2"},
        {"RANK=0 WORLD_SIZE=1 PMIX_RANK=0", "WORLD_SIZE*1*PMIX_RANK*0"},
        {"RANK=0 WORLD_SIZE=1 DMLC_NUM_WORKER=2", "DMLC_NUM_WORKER*2*WORLD_SIZE*1"},
        {"HOROVOD_RANK=0 HOROVOD_SIZE=1" STEP_2, "HOROVOD_SIZE*1*SLURM_STEP_NUM_TASKS"},
        {"DMLC_WORKER_ID=0 DMLC_NUM_WORKER=1" MPI_4, "DMLC_NUM_WORKER*1*OMPI_COMM"},
        {"DMLC_NUM_WORKER=1 BPSR_LAUNCH_ID=x BYTEPS_LOCAL_RANK=0 BYTEPS_LOCAL_SIZE=2" STEP_2,
         "DMLC_NUM_WORKER*1*SLURM_STEP_NUM_TASKS*2"},
        {"PMIX_RANK=0 PMIX_NAMESPACE=x", "PMIX_RANK*without WORLD_SIZE"},
        {"PALS_RANKID=0", "PALS_RANKID*without WORLD_SIZE"},
        {"SLURM_PROCID=1 SLURM_NTASKS=2", "SLURM_PROCID is set without"},
        {"HOROVOD_SIZE=2", "HOROVOD_SIZE*without HOROVOD_RANK"},
        {"WORLD_SIZE=2" STEP_1, "WORLD_SIZE*without RANK"},
        {DAEMON STEP_1, "SLURM_STEP_NUM_TASKS*1*DMLC_PS_ROOT_URI"},
        {"LOCAL_RANK=1", "LOCAL_RANK*without RANK"},
        {"TF_CONFIG={\"cluster\":{\"worker\":[\"a:1\",\"b:2\"]},\"task\":{\"index\":0}}",
         "TF_CONFIG shows"},
        {"SM_HOSTS=[\"algo-1\",\"algo-2\"]", "SM_HOSTS shows"},
        {"AWS_BATCH_JOB_NUM_NODES=2" STEP_1, "AWS_BATCH_JOB_NUM_NODES shows"},
    };
    for (size_t i = 0; i < BPSR_COUNT(cases); i++)
        refuses(&defaults, cases[i][0], cases[i][1]);
    refuses(BPSR_CONFIG(.size = 1), "BPSR_JOB_NONCE=x RANK=0 WORLD_SIZE=1" MPI_4, "OMPI_COMM");
    assert_true(is_local(find_with(BPSR_CONFIG(.size = 1), "HOME=/" MPI_4)));
    assert_true(is_local(FIND("SM_HOSTS=[\"a\"] TF_CONFIG={\"worker\":[\"a:1\"],\"index\":0}")));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_first_launcher_in_the_order_gives_the_rank),
        cmocka_unit_test(test_a_process_with_no_launcher_is_a_job_of_its_own),
        cmocka_unit_test(test_the_ranks_of_one_machine_meet_without_a_port),
        cmocka_unit_test(test_a_root_uri_means_a_daemon),
        cmocka_unit_test(test_rank_0_hosts_clear_of_torchs_ports),
        cmocka_unit_test(test_a_slurm_step_meets_at_its_first_host),
        cmocka_unit_test(test_the_callers_address_beats_the_environment),
        cmocka_unit_test(test_contradictions_name_the_variable),
        cmocka_unit_test(test_each_launcher_gives_a_place_and_a_name),
        cmocka_unit_test(test_launchers_nest),
        cmocka_unit_test(test_a_name_holds_only_what_all_ranks_share),
        cmocka_unit_test(test_masters_are_compared_by_what_they_resolve_to),
        cmocka_unit_test(test_hydras_socket_names_a_job_only_if_an_ancestor_made_it),
        cmocka_unit_test(test_no_rank_trains_alone_by_mistake),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
