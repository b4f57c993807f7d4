#include "server/server.h"

#include <stdlib.h>

#include "base/shape.h"
#include "reactor/fabric/fabric.h"

/* An MPI's set-up script may have exported FI_PROVIDER, which must not mean TCP in silence. */
static int check_rdma(const struct bpsr_settings *settings, struct bpsr_fault *fault) {
    struct bpsr_fabric_device device;
    struct bpsr_log log = bpsr_log_for(settings, "bpsr");
    int status =
        bpsr_fabric_find(&device, settings->rdma_device, bpsr_shape_guess(settings).lanes, fault);
    if (status == 0 && !device.is_hardware)
        bpsr_log(
            &log, BPSR_LOG_NOTICE,
            "lanes use libfabric's %s because FI_PROVIDER names it; for verbs or EFA, unset it",
            device.provider);
    return status;
}

int bpsr_server_check_settings(const struct bpsr_settings *settings, struct bpsr_fault *fault) {
    if (bpsr_kernels_find(settings->kernels) == NULL)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "BPSR_KERNELS is \"%s\", but it must be auto or, if this processor has "
                         "it, one of scalar, avx2, avx512 and neon (auto gives %s)",
                         settings->kernels, bpsr_kernels_name(bpsr_kernels_find("auto")));
    if (!bpsr_congestion_is_allowed(settings->congestion))
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "BPSR_TCP_CONGESTION is \"%s\", but it must be auto, system, or a name "
                         "from the sysctl net.ipv4.tcp_allowed_congestion_control",
                         settings->congestion);
    return settings->rdma ? check_rdma(settings, fault) : 0;
}

/* ---- Listening ---- */

static void report(struct bpsr_server *server, uint32_t suspect, const struct bpsr_fault *fault) {
    if (server->tenancy == NULL)
        bpsr_member_report(server->member, suspect, fault);
    else if (!server->stopping)
        bpsr_member_report_tenant(server->member, server->credentials.job, suspect, fault);
}

/* Each lane goes to the core that will sum what it brings. */
void bpsr_server_take_lane(struct bpsr_server *server, struct bpsr_connection connection,
                           struct bpsr_lane_claim claim) {
    const struct bpsr_settings *settings = server->member->settings;
    if (claim.rank >= server->ranks.size || claim.lane >= server->shard_count) {
        bpsr_socket_close(connection.fd);
        server->member->core->counters.connections_dropped++;
        return;
    }
    server->lane_count = (uint32_t)bpsr_max(server->lane_count, claim.lane + 1);
    bpsr_connection_tune(&connection, settings);
    if (!bpsr_shard_add_lane(&server->shards[claim.lane], &connection, claim))
        report(server, BPSR_NO_NODE, &bpsr_no_memory);
}

static void accepted(struct bpsr_listener *listener, const struct bpsr_connection *connection,
                     struct bpsr_lane_claim claim) {
    bpsr_server_take_lane(BPSR_CONTAINER(listener, struct bpsr_server, listener), *connection,
                          claim);
}

static void accepted_near(struct bpsr_listener *listener, const struct bpsr_connection *connection,
                          struct bpsr_lane_claim claim) {
    bpsr_server_take_lane(BPSR_CONTAINER(listener, struct bpsr_server, near_listener), *connection,
                          claim);
}

static void starved(struct bpsr_listener *listener, const struct bpsr_fault *fault) {
    report(BPSR_CONTAINER(listener, struct bpsr_server, listener), BPSR_NO_NODE, fault);
}

static void starved_near(struct bpsr_listener *listener, const struct bpsr_fault *fault) {
    report(BPSR_CONTAINER(listener, struct bpsr_server, near_listener), BPSR_NO_NODE, fault);
}

/* A failure here shows as a failed dial, for which the scheduler has a way round. */
static void listen_near(struct bpsr_server *server, const struct bpsr_roster *roster) {
    struct bpsr_endpoint endpoint = bpsr_near_endpoint(roster->job, roster->node);
    struct bpsr_fault fault;
    if (bpsr_listener_bind(&server->near_listener, &endpoint, "restart the job", &fault) == 0)
        bpsr_listener_accept(&server->near_listener, &server->credentials);
    else
        bpsr_log(server->member->log, BPSR_LOG_INFO, "%s", fault.text);
}

/* ---- Stopping ---- */

static void part_stopped(struct bpsr_server *server) {
    if (--server->parts_running > 0)
        return;
    free(server->shards);
    bpsr_ranks_destroy(&server->ranks);
    server->stopped(server);
}

static void listener_closed(struct bpsr_listener *listener) {
    part_stopped(BPSR_CONTAINER(listener, struct bpsr_server, listener));
}

static void near_listener_closed(struct bpsr_listener *listener) {
    part_stopped(BPSR_CONTAINER(listener, struct bpsr_server, near_listener));
}

static void shard_retired(struct bpsr_shard *shard) {
    if (++shard->server->shards_retired == shard->server->shard_count)
        bpsr_server_stop(shard->server);
}

static void shard_stopped(struct bpsr_shard *shard) {
    part_stopped(shard->server);
}

static void shard_failed(struct bpsr_shard *shard) {
    report(shard->server, shard->suspect, &shard->fault);
}

void bpsr_server_stop(struct bpsr_server *server) {
    if (server->stopping)
        return;
    server->stopping = true;
    server->parts_running = server->shard_count + 2;
    bpsr_listener_close(&server->listener);
    bpsr_listener_close(&server->near_listener);
    for (uint32_t i = 0; i < server->shard_count; i++)
        bpsr_shard_stop(&server->shards[i]);
}

void bpsr_server_retire(struct bpsr_server *server) {
    if (server->retiring || server->stopping)
        return;
    server->retiring = true;
    for (uint32_t i = 0; i < server->shard_count; i++)
        bpsr_shard_retire(&server->shards[i]);
    if (server->shard_count == 0)
        bpsr_server_stop(server);
}

/* ---- Starting ---- */

static bool make_shards(struct bpsr_server *server) {
    const struct bpsr_settings *settings = server->member->settings;
    struct bpsr_reactor *reactor = server->member->core->reactor;
    server->shards = calloc(reactor->core_count, sizeof *server->shards);
    for (; server->shards != NULL && server->shard_count < reactor->core_count;
         server->shard_count++) {
        struct bpsr_shard *shard = &server->shards[server->shard_count];
        *shard = (struct bpsr_shard){.server = server,
                                     .core = &reactor->cores[server->shard_count],
                                     .settings = settings,
                                     .lane_count = &server->lane_count,
                                     .tenants = server->tenancy != NULL
                                                    ? &server->tenancy->shards[server->shard_count]
                                                    : NULL,
                                     .failed = shard_failed,
                                     .retired = shard_retired,
                                     .stopped = shard_stopped};
        if (!bpsr_shard_init(shard, &server->ranks, bpsr_kernels_find(settings->kernels)))
            return false;
    }
    return server->shards != NULL;
}

bool bpsr_server_prepare(struct bpsr_server *server, const struct bpsr_roster *roster) {
    if (server->ranks.size > 0)
        return true;
    server->credentials = server->member->credentials;
    server->credentials.job = roster->job;
    if (!bpsr_ranks_init(&server->ranks, roster) || !make_shards(server)) {
        report(server, BPSR_NO_NODE, &bpsr_no_memory);
        return false;
    }
    listen_near(server, roster);
    return true;
}

static void offer_service(struct bpsr_server *server) {
    bpsr_member_offer_service(
        server->member,
        (struct bpsr_frame){.kind = BPSR_FRAME_SERVING, .slot = server->credentials.job},
        (struct bpsr_service){server->endpoint, server->shard_count,
                              (uint64_t)server->member->settings->server_memory_bytes});
}

static bool listen_far(struct bpsr_server *server) {
    struct bpsr_member *member = server->member;
    struct bpsr_fault fault;
    /* A running job is not lost for the want of a port, which a draining server may still have. */
    if (bpsr_reach_listen(member, &server->listener, member->state == BPSR_MEMBER_STARTED,
                          &server->endpoint, &fault) != 0) {
        report(server, BPSR_NO_NODE, &fault);
        return false;
    }
    bpsr_listener_accept(&server->listener, &server->credentials);
    if (!member->hosts_scheduler)
        bpsr_listener_warn_if_open(&server->listener);
    return server->listens = true;
}

void bpsr_server_serve(struct bpsr_server *server, const struct bpsr_roster *roster) {
    bpsr_server_expect_lanes(server, true);
    if (bpsr_server_prepare(server, roster) && (server->listens || listen_far(server)))
        offer_service(server);
}

void bpsr_server_serve_tenant(struct bpsr_server *server, const struct bpsr_roster *roster,
                              struct bpsr_tenancy *tenancy) {
    server->tenancy = tenancy;
    server->endpoint = tenancy->endpoint;
    if (bpsr_server_prepare(server, roster))
        offer_service(server);
}

void bpsr_server_expect_lanes(struct bpsr_server *server, bool expects) {
    server->listener.expects_few = server->near_listener.expects_few = !expects;
}

void bpsr_server_init(struct bpsr_server *server, struct bpsr_member *member,
                      void (*stopped)(struct bpsr_server *server)) {
    *server = (struct bpsr_server){
        .member = member,
        .stopped = stopped,
        .listener = {.core = member->core,
                     .log = member->log,
                     .accepted = accepted,
                     .closed = listener_closed,
                     .starved = starved},
        .near_listener = {.core = member->core,
                          .log = member->log,
                          .accepted = accepted_near,
                          .closed = near_listener_closed,
                          .starved = starved_near},
    };
}
