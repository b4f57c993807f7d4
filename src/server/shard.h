/* The part of a server that one core owns: one lane from each rank, and the slots that they feed.
 * Each function is called on core 0, and acts on the shard's own core by mail. */
#ifndef BPSR_SERVER_SHARD_H
#define BPSR_SERVER_SHARD_H

#include "net/handshake.h"
#include "server/slots.h"

struct bpsr_shard {
    /* The server sets these first. The handlers run on core 0, at most once. */
    struct bpsr_server *server;
    struct bpsr_core *core;
    const struct bpsr_settings *settings;
    struct bpsr_list *tenants; /* The shards on its core that share its limit. May be NULL. */
    void (*failed)(struct bpsr_shard *shard);
    void (*retired)(struct bpsr_shard *shard);
    void (*stopped)(struct bpsr_shard *shard);

    struct bpsr_fault fault;
    uint32_t suspect;

    struct bpsr_list among_tenants;
    struct bpsr_slots slots;
    struct bpsr_inlet **inlets; /* By rank. */
    struct bpsr_list parted;    /* Inlets of past epochs, until their ranks hang up. */
    uint32_t inlet_count;
    uint32_t epoch; /* 0 until the job starts. */
    bool retiring, stopping;
    struct bpsr_mail retire, stop, fault_report;
};

/* False without the memory; the shard then needs no stopping. */
bool bpsr_shard_init(struct bpsr_shard *shard, const struct bpsr_ranks *ranks,
                     const struct bpsr_kernels *kernels);

/* Takes over the connection. It lies dormant until the claim's epoch starts. */
bool bpsr_shard_add_lane(struct bpsr_shard *shard, const struct bpsr_connection *connection,
                         struct bpsr_lane_claim claim);

/* False without the memory. */
bool bpsr_shard_start(struct bpsr_shard *shard, uint32_t epoch);

/* Once its slots have drained, says goodbye on every lane. retired runs when all have closed. */
void bpsr_shard_retire(struct bpsr_shard *shard);

/* The last call. */
void bpsr_shard_stop(struct bpsr_shard *shard);

#endif
