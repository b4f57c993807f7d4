#include "cluster.h"

#include <arpa/inet.h>
#include <unistd.h>

#include "sched/daemon.h"
#include "server/daemon.h"

#define TOKEN "a test's secret"

/* Bound but not listening, the socket keeps other programs off the port without being in the
 * scheduler's way. */
static void hold_port(struct cluster *cluster) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof address;
    int fd = cluster->port_holder = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    REQUIRE(fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0);
    REQUIRE(bind(fd, (struct sockaddr *)&address, length) == 0);
    REQUIRE(getsockname(fd, (struct sockaddr *)&address, &length) == 0);
    snprintf(cluster->address, sizeof cluster->address, "127.0.0.1:%u", ntohs(address.sin_port));
}

void cluster_prepare(struct cluster *cluster, void **state, uint32_t size) {
    *cluster = (struct cluster){.size = size, .descriptors_before = count_entries("/proc/self/fd")};
    cluster->io = backend_of(state);
    hold_port(cluster);
}

static const char *io_setting(const struct cluster *cluster) {
    return cluster->io == BPSR_IO_URING ? "BPSR_IO=uring" : "BPSR_IO=libevent";
}

/* libfabric itself reads FI_PROVIDER. */
static const char *rdma_setting(void) {
    return getenv("TEST_RDMA") != NULL ? "DMLC_ENABLE_RDMA=1" : "DMLC_ENABLE_RDMA=0";
}

void cluster_start_rank(struct cluster *cluster, uint32_t rank) {
    char machine[32], cores[32], servers[32];
    snprintf(machine, sizeof machine, "DMLC_WORKER_ID=%c",
             cluster->layout != NULL ? cluster->layout[rank] : (char)('0' + rank));
    snprintf(cores, sizeof cores, "BPSR_CORES=%u",
             cluster->layout != NULL ? 2 + rank % 2 : rank + 1);
    snprintf(servers, sizeof servers, "DMLC_NUM_SERVER=%u", cluster->server_count);
    bpsr_config config = BPSR_CONFIG_INIT;
    config.rank = (int32_t)rank;
    config.size = (int32_t)cluster->size;
    config.address = cluster->address;
    config.token = TOKEN;
    config.external_scheduler = cluster->has_scheduler;
    config.settings = STRINGS(machine, cores, servers, io_setting(cluster), "BPSR_LOG_LEVEL=fatal",
                              rdma_setting(), cluster->setting);
    config.ignore_environment = 1;
    REQUIRE_OK(bpsr_init_start(&cluster->jobs[rank], &config));
}

static void join(void *context, uint32_t rank) {
    struct cluster *cluster = context;
    if (rank > 0)
        cluster_start_rank(cluster, rank);
    REQUIRE_OK(bpsr_init_wait(cluster->jobs[rank], PATIENCE_MS));
}

static void load_for_daemon(const struct cluster *cluster, struct bpsr_settings *settings) {
    struct bpsr_fault fault;
    char scheduler[64];
    static const char token[] = "BPSR_TOKEN=" TOKEN;
    snprintf(scheduler, sizeof scheduler, "DMLC_PS_ROOT_URI=%s", cluster->address);
    REQUIRE_OK(bpsr_settings_load(
        settings, STRINGS(scheduler, token, io_setting(cluster), "BPSR_CORES=2", rdma_setting()),
        NULL, &fault));
}

static void *serve(void *cluster) {
    struct bpsr_settings settings;
    load_for_daemon(cluster, &settings);
    bpsr_server_run(&settings, NULL);
    return NULL;
}

static void *schedule(void *cluster) {
    struct bpsr_settings settings;
    load_for_daemon(cluster, &settings);
    bpsr_sched_run(&settings);
    return NULL;
}

static void assemble(struct cluster *cluster, uint32_t server_count) {
    cluster->server_count = server_count;
    /* First, which usually spares the others a pause before they dial again. */
    cluster_start_rank(cluster, 0);
    for (uint32_t i = 0; i < server_count; i++)
        REQUIRE(pthread_create(&cluster->servers[i], NULL, serve, cluster) == 0);
    in_threads(cluster->size, join, cluster);
}

void cluster_open_with_servers(struct cluster *cluster, void **state, uint32_t size,
                               uint32_t server_count) {
    cluster_prepare(cluster, state, size);
    assemble(cluster, server_count);
}

void cluster_open_on(struct cluster *cluster, void **state, const char *layout,
                     uint32_t server_count) {
    cluster_prepare(cluster, state, (uint32_t)strlen(layout));
    cluster->layout = layout;
    assemble(cluster, server_count);
}

void cluster_open_at_scheduler(struct cluster *cluster, void **state, uint32_t size) {
    cluster_prepare(cluster, state, size);
    cluster->has_scheduler = true;
    REQUIRE(pthread_create(&cluster->scheduler, NULL, schedule, cluster) == 0);
    assemble(cluster, 0);
}

void cluster_open(struct cluster *cluster, void **state, uint32_t size) {
    cluster_open_with_servers(cluster, state, size, 0);
}

void cluster_add_server(struct cluster *cluster) {
    REQUIRE(pthread_create(&cluster->servers[cluster->server_count++], NULL, serve, cluster) == 0);
    bpsr_info info = BPSR_INFO_INIT;
    for (int waited_ms = 0; (uint32_t)info.servers < cluster->server_count; waited_ms++) {
        REQUIRE(waited_ms < PATIENCE_MS && bpsr_get_info(cluster->jobs[0], &info) == 0);
        sleep_ms(1);
    }
}

static void leave(void *context, uint32_t rank) {
    struct cluster *cluster = context;
    if (cluster->jobs[rank] != NULL)
        cluster->statuses[rank] = bpsr_shutdown(cluster->jobs[rank]);
    cluster->jobs[rank] = NULL;
}

void cluster_end(struct cluster *cluster) {
    in_threads(cluster->size, leave, cluster);
    for (uint32_t i = 0; i < cluster->server_count; i++)
        pthread_join(cluster->servers[i], NULL);
    if (cluster->has_scheduler)
        pthread_join(cluster->scheduler, NULL);
    close(cluster->port_holder);
    assert_int_equal(count_entries("/proc/self/fd"), cluster->descriptors_before);
}

void cluster_close(struct cluster *cluster) {
    cluster_end(cluster);
    for (uint32_t rank = 0; rank < cluster->size; rank++)
        REQUIRE_OK(cluster->statuses[rank]);
}

int finish(bpsr_op *op) {
    int status = bpsr_wait_for(op, PATIENCE_MS);
    REQUIRE(status != BPSR_PENDING);
    REQUIRE_STATUS(bpsr_wait(op), status);
    return status;
}

uint32_t *tensor_new(uint64_t seed, uint32_t rank, size_t count) {
    struct random random = random_stream(seed * MOST_RANKS + rank);
    uint32_t *tensor = allocate(count * sizeof *tensor);
    random_fill(&random, tensor, count * sizeof *tensor);
    return tensor;
}

void tensor_check_sum(const uint32_t *tensor, uint64_t seed, uint32_t size, size_t count) {
    uint32_t *sum = allocate(count * sizeof *sum);
    for (uint32_t rank = 0; rank < size; rank++) {
        uint32_t *part = tensor_new(seed, rank, count);
        add_words(sum, part, count);
        free(part);
    }
    bool is_the_sum = memcmp(tensor, sum, count * sizeof *sum) == 0;
    free(sum);
    REQUIRE(is_the_sum);
}
