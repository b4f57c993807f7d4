/* The part of a server that one core owns: one link from each machine, and the slots that they
 * feed. Unless noted, each function is called on core 0, and acts on the shard's own core by mail.
 */
#ifndef BPSR_SERVER_SHARD_H
#define BPSR_SERVER_SHARD_H

#include "net/handshake.h"
#include "server/slots.h"

struct bpsr_shard {
    /* The server sets these first. The handlers run on core 0, at most once. */
    struct bpsr_server *server;
    struct bpsr_core *core;
    const struct bpsr_settings *settings;
    const _Atomic uint32_t *lane_count; /* The server's. */
    struct bpsr_list *tenants;          /* The shards that share its core's memory. May be NULL. */
    const struct bpsr_fault *verdict;   /* It may set this before it stops the shard, to pass on. */
    void (*failed)(struct bpsr_shard *shard);
    void (*retired)(struct bpsr_shard *shard);
    void (*stopped)(struct bpsr_shard *shard);
    /* Only on core 0's shard, and each time: a rank has left, or the last link has closed. */
    void (*heard_of_leaver)(struct bpsr_shard *shard);

    struct bpsr_fault fault;
    uint32_t suspect;

    enum {
        BPSR_SHARD_SERVING,
        BPSR_SHARD_RETIRING,
        BPSR_SHARD_RETIRED,
        BPSR_SHARD_STOPPING,
    } state;
    struct bpsr_slots slots;
    struct bpsr_list inlets, among_tenants;
    uint32_t local_goodbyes;
    int64_t granted_bytes; /* The most that its store has been allowed. */
    struct bpsr_mail retire, stop, fault_report;
};

/* False without the memory; the shard then needs no stopping. */
bool bpsr_shard_init(struct bpsr_shard *shard, const struct bpsr_ranks *ranks,
                     const struct bpsr_kernels *kernels);

/* Takes over the connection. False without the memory. */
bool bpsr_shard_add_lane(struct bpsr_shard *shard, const struct bpsr_connection *connection);

/* For ranks that had left before it was dialled. False without the memory. */
bool bpsr_shard_note_leavers(struct bpsr_shard *shard, const struct bpsr_rank_set *leavers);

/* Once its answers have gone, and no rank needs it as a relay, says goodbye on every link. retired
 * runs when all have closed. */
void bpsr_shard_retire(struct bpsr_shard *shard);

/* The last call. */
void bpsr_shard_stop(struct bpsr_shard *shard);

/* On its own core. The first, from quota.c, sets the slots' limits for now, and may call the second
 * for another tenant, which breaks that one's links. */
void bpsr_shard_apportion_memory(struct bpsr_shard *shard);
void bpsr_shard_evict(struct bpsr_shard *shard);

#endif
