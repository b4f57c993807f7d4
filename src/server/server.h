/* The summation service for one generation of one job, on every core of a reactor. bpsr-server runs
 * one, a tenant, for each job that it serves, and a worker may embed one. A worker that shares its
 * machine also runs a local one, for that machine's ranks alone.
 * Call it on core 0. It reports its failures, and its address, through its owner's member. */
#ifndef BPSR_SERVER_SERVER_H
#define BPSR_SERVER_SERVER_H

#include "net/listener.h"
#include "net/member.h"
#include "server/shard.h"

/* What the tenants of a bpsr-server share. */
struct bpsr_tenancy {
    struct bpsr_endpoint endpoint;
    struct bpsr_list shards[BPSR_MAX_CORES]; /* Each list is its core's. */
};

struct bpsr_server {
    struct bpsr_member *member;
    void (*stopped)(struct bpsr_server *server);

    struct bpsr_tenancy *tenancy; /* NULL in a worker. */
    struct bpsr_credentials credentials;
    bool may_take_any_port; /* If its own is taken, as by a server that is about to drain. */
    struct bpsr_listener listener;
    struct bpsr_listener near_listener; /* An abstract socket, for the ranks of its machine. */
    struct bpsr_ranks ranks;
    struct bpsr_shard *shards;
    uint32_t shard_count, shards_retired, parts_running;
    uint32_t epoch; /* 0 until it has started. */
    bool retiring, stopping;
};

/* Checks the settings that a server or a worker's lanes would trip over later. Any thread. */
int bpsr_server_check_settings(const struct bpsr_settings *settings, struct bpsr_fault *fault);

void bpsr_server_init(struct bpsr_server *server, struct bpsr_member *member,
                      void (*stopped)(struct bpsr_server *server));

/* Listens, prepares for the roster's ranks, and tells the scheduler where to send them. */
void bpsr_server_serve(struct bpsr_server *server, const struct bpsr_roster *roster);

/* Likewise, but its owner listens, and hands it each lane that names its job. */
void bpsr_server_serve_tenant(struct bpsr_server *server, const struct bpsr_roster *roster,
                              struct bpsr_tenancy *tenancy);
void bpsr_server_take_lane(struct bpsr_server *server, struct bpsr_connection connection,
                           struct bpsr_lane_claim claim);

/* Instead of those. ranks are this machine's, in order. If it can't listen, their dials
 * fail, and the job goes on without a local stage. */
void bpsr_server_serve_locally(struct bpsr_server *server, const struct bpsr_roster *roster,
                               const uint32_t *ranks, uint32_t count);

/* Every rank has opened its lanes for this epoch. False if that is out of turn. */
bool bpsr_server_start(struct bpsr_server *server, uint32_t epoch);

/* The epoch is ending, so every rank will soon dial again. */
void bpsr_server_expect_lanes(struct bpsr_server *server);

/* Finishes the slots that can be finished, says goodbye to every rank, and then stops. For a
 * local server whose own rank has left it. May be called again. */
void bpsr_server_retire(struct bpsr_server *server);

/* stopped runs once, later, whatever has been called before. May be called again. */
void bpsr_server_stop(struct bpsr_server *server);

#endif
