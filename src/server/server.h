/* The summation service for one generation of one job, on every core of a reactor. bpsr-server runs
 * one, a tenant, for each job that it serves, and a rank has one to be its machine's relay, or to
 * sum a share.
 * Call it on core 0. It reports its address through its owner's member. */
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

struct bpsr_server_handler {
    /* As bpsr_member_report has it. */
    void (*failed)(struct bpsr_server *server, uint32_t suspect, const struct bpsr_fault *fault);
    void (*heard_of_leaver)(struct bpsr_server *server);
    void (*stopped)(struct bpsr_server *server);
};

struct bpsr_server {
    struct bpsr_member *member;
    const struct bpsr_server_handler *handler;
    /* The owner may set it before it stops the server, which then passes it on to every peer. */
    const struct bpsr_fault *verdict;

    int *board; /* Likewise before any link opens; see bpsr_connection. */

    struct bpsr_tenancy *tenancy; /* NULL in a worker. */
    struct bpsr_credentials credentials;
    struct bpsr_listener listener;
    struct bpsr_listener near_listener; /* An abstract socket, for the ranks of its machine. */
    struct bpsr_ranks ranks;
    struct bpsr_shard *shards;
    uint32_t shard_count, shards_retired, parts_running;
    _Atomic uint32_t lane_count; /* Those dialled: on a shared machine, maybe not all its shards. */
    struct bpsr_endpoint endpoint;
    struct bpsr_rank_set leavers; /* Kept once it has stopped, when it may be the last witness. */
    bool has_leavers, listens, retiring, stopping;
};

/* Checks the settings that a server or a worker's lanes would trip over later. Any thread. */
int bpsr_server_check_settings(const struct bpsr_settings *settings, struct bpsr_fault *fault);

void bpsr_server_init(struct bpsr_server *server, struct bpsr_member *member,
                      const struct bpsr_server_handler *handler);

/* Gets ready for the ranks of its own machine. If it can't listen, their dials fail, and the job
 * goes on without relays. False if it has reported a failure. May be called again. */
bool bpsr_server_prepare(struct bpsr_server *server, const struct bpsr_roster *roster);

/* Also listens for other machines, and tells the scheduler where. May be called again. */
void bpsr_server_serve(struct bpsr_server *server, const struct bpsr_roster *roster);

/* Likewise, but its owner listens, and hands it each lane that names its job. */
void bpsr_server_serve_tenant(struct bpsr_server *server, const struct bpsr_roster *roster,
                              struct bpsr_tenancy *tenancy);
void bpsr_server_take_lane(struct bpsr_server *server, struct bpsr_connection connection);

/* Whether every machine is about to dial it. */
void bpsr_server_expect_lanes(struct bpsr_server *server, bool expects);

/* The links by which one core of a prepared server passes its machine's frames on. */
static inline struct bpsr_uplinks *bpsr_server_relay(struct bpsr_server *server, uint32_t core) {
    return &server->shards[core].slots.uplinks;
}

/* Core 0's, which every rank that has left has told. NULL unless it is running. */
static inline const struct bpsr_slots *bpsr_server_first_slots(const struct bpsr_server *server) {
    return server->shard_count > 0 && !server->stopping ? &server->shards[0].slots : NULL;
}

/* For one that is running: nobody has a link to it. */
static inline bool bpsr_server_is_deserted(const struct bpsr_server *server) {
    return bpsr_list_empty(&server->shards[0].inlets);
}

/* LEAVERS: to a scheduler that has been away, and from one. The second is false if it is malformed.
 */
void bpsr_server_tell_leavers(struct bpsr_server *server);
bool bpsr_server_hear_leavers(struct bpsr_server *server, struct bpsr_codec *body);

/* For one that has no share, and whose own rank has left: it stops once no other rank needs it. May
 * be called again. */
void bpsr_server_retire(struct bpsr_server *server);

/* stopped runs once, later, whatever has been called before. May be called again. */
void bpsr_server_stop(struct bpsr_server *server);

#endif
