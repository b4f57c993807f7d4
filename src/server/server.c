#include "server/server.h"

#include <stdlib.h>

#include "base/shape.h"
#include "net/team.h"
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
    if (server->tenancy == NULL || !server->stopping)
        server->handler->failed(server, suspect, fault);
}

/* Each lane goes to the core that will sum what it brings. */
void bpsr_server_take_lane(struct bpsr_server *server, struct bpsr_connection connection) {
    const struct bpsr_link_claim claim = connection.claim;
    const struct bpsr_settings *settings = server->member->settings;
    if (claim.rank >= server->ranks.size || claim.lane >= server->shard_count ||
        !bpsr_id_equal(connection.team, server->credentials.team)) {
        bpsr_socket_close(connection.fd);
        server->member->core->counters.connections_dropped++;
        return;
    }
    /* By dialling fewer, a team would have more of their cores' memory. */
    server->lane_count = bpsr_team_is_none(connection.team) || server->tenancy == NULL
                             ? (uint32_t)bpsr_max(server->lane_count, claim.lane + 1)
                             : server->shard_count;
    bpsr_connection_tune(&connection, settings);
    /* A core's shared memory holds every tenant's results. */
    connection.shares_memory &= server->tenancy == NULL || bpsr_team_is_none(connection.team);
    connection.board = claim.lane == 0 ? server->board : NULL;
    connection.wants_receipts = server->tenancy != NULL;
    if (!bpsr_shard_add_lane(&server->shards[claim.lane], &connection))
        report(server, BPSR_NO_NODE, &bpsr_no_memory);
}

static void accepted(struct bpsr_listener *listener, const struct bpsr_connection *connection) {
    bpsr_server_take_lane(BPSR_CONTAINER(listener, struct bpsr_server, listener), *connection);
}

static void accepted_near(struct bpsr_listener *listener,
                          const struct bpsr_connection *connection) {
    bpsr_server_take_lane(BPSR_CONTAINER(listener, struct bpsr_server, near_listener), *connection);
}

static void starved(struct bpsr_listener *listener, const struct bpsr_fault *fault) {
    report(BPSR_CONTAINER(listener, struct bpsr_server, listener), BPSR_NO_NODE, fault);
}

static void starved_near(struct bpsr_listener *listener, const struct bpsr_fault *fault) {
    report(BPSR_CONTAINER(listener, struct bpsr_server, near_listener), BPSR_NO_NODE, fault);
}

/* A failure here shows as a failed dial, for which the scheduler has a way round. */
static void listen_near(struct bpsr_server *server, const struct bpsr_roster *roster) {
    struct bpsr_endpoint endpoint = bpsr_near_endpoint(
        roster->job, roster->node, server->tenancy != NULL ? server->tenancy->endpoint.port : 0);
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
    server->handler->stopped(server);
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
    for (uint32_t i = 0; i < server->shard_count; i++) {
        server->shards[i].verdict = server->verdict;
        bpsr_shard_stop(&server->shards[i]);
    }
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

/* ---- Leavers ---- */

static void remember_leavers(struct bpsr_server *server, const struct bpsr_rank_set *leavers) {
    bpsr_rank_set_merge(&server->leavers, leavers);
    server->has_leavers = true;
}

static void shard_heard_of_leaver(struct bpsr_shard *shard) {
    remember_leavers(shard->server, &shard->slots.leavers);
    shard->server->handler->heard_of_leaver(shard->server);
}

void bpsr_server_tell_leavers(struct bpsr_server *server) {
    if (server->has_leavers && bpsr_member_is_linked(server->member))
        bpsr_link_send(&server->member->link,
                       &(struct bpsr_frame){.kind = BPSR_FRAME_LEAVERS,
                                            .length = sizeof server->leavers,
                                            .slot = server->credentials.job},
                       &server->leavers);
}

bool bpsr_server_hear_leavers(struct bpsr_server *server, struct bpsr_codec *body) {
    struct bpsr_rank_set leavers = {0};
    BPSR_CODE(body, leavers);
    if (!body->bad)
        remember_leavers(server, &leavers);
    for (uint32_t i = 0; i < server->shard_count && !body->bad && !server->stopping; i++) {
        if (!bpsr_shard_note_leavers(&server->shards[i], &leavers))
            report(server, BPSR_NO_NODE, &bpsr_no_memory);
    }
    return !body->bad;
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
                                     .stopped = shard_stopped,
                                     .heard_of_leaver = shard_heard_of_leaver};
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
    server->credentials.team = roster->team;
    struct bpsr_fault fault;
    if ((!bpsr_id_equal(roster->team, server->member->credentials.team) &&
         bpsr_team_key(server->credentials.key, &server->member->credentials, roster->team,
                       &fault) != 0) ||
        !bpsr_ranks_init(&server->ranks, roster) || !make_shards(server)) {
        report(server, BPSR_NO_NODE, &bpsr_no_memory);
        return false;
    }
    listen_near(server, roster);
    return true;
}

static void offer_service(struct bpsr_server *server) {
    const struct bpsr_settings *settings = server->member->settings;
    int64_t memory_bytes = settings->server_memory_bytes;
    if (server->tenancy != NULL && settings->job_memory_bytes != BPSR_UNSET)
        memory_bytes = bpsr_min(memory_bytes, settings->job_memory_bytes);
    bpsr_member_offer_service(
        server->member,
        (struct bpsr_frame){.kind = BPSR_FRAME_SERVING, .slot = server->credentials.job},
        (struct bpsr_service){server->endpoint, server->shard_count, (uint64_t)memory_bytes});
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
    int64_t lanes = (int64_t)roster->machine_count * server->member->core->reactor->core_count;
    struct bpsr_fault fault;
    if (server->member->settings->rdma && bpsr_fabric_check_room(lanes, &fault) != 0)
        report(server, BPSR_NO_NODE, &fault);
    else if (bpsr_server_prepare(server, roster))
        offer_service(server);
}

void bpsr_server_expect_lanes(struct bpsr_server *server, bool expects) {
    server->listener.expects_few = server->near_listener.expects_few = !expects;
}

void bpsr_server_init(struct bpsr_server *server, struct bpsr_member *member,
                      const struct bpsr_server_handler *handler) {
    *server = (struct bpsr_server){
        .member = member,
        .handler = handler,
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
