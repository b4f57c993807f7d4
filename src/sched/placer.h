/* Decides who sums what in one generation of a job: takes its nodes from their rosters to the
 * start, and then remaps lanes as servers come, drain, or turn out slow. It knows nothing of how
 * nodes are admitted. On the scheduler's core.
 *
 * A handler may run inside any call. Only failed may stop the placer. */
#ifndef BPSR_SCHED_PLACER_H
#define BPSR_SCHED_PLACER_H

#include "base/map.h"
#include "net/control.h"
#include "reactor/reactor.h"

/* The last rates that were seen, in bytes for each ns. */
struct bpsr_samples {
    uint32_t count;
    float values[32];
};

/* One node's part in one generation. It must last until it is released, or the placer stops. */
/* Of a lost server's results. The ranks' windows allow far less. */
#define BPSR_MOST_GATHERED_BYTES ((size_t)512 << 20)

struct bpsr_seat {
    /* The owner zeroes it, and sets these. */
    const struct bpsr_application *application;
    const char *origin;              /* Such as "node3, 192.0.2.7, pid 4242". */
    uint32_t local_rank, local_size; /* A rank's. */

    /* The placer sets these, and the owner may read them. */
    struct bpsr_placer *placer;
    uint32_t number;  /* The ranks come first. A server that has gone leaves its number free. */
    uint32_t machine; /* BPSR_NO_MACHINE for a bpsr-server on a spare one. */
    bool serves;      /* The job relies on its server. */
    bool has_left;    /* A rank that has shut down, and follows no more placements. */

    enum {
        BPSR_SEAT_IDLE,
        BPSR_SEAT_ASKED, /* For its address. */
        BPSR_SEAT_LISTENING,
        BPSR_SEAT_LISTED, /* The ranks are dialling it. */
        BPSR_SEAT_LINKED,
    } state;
    struct bpsr_service service;
    uint32_t first_lane, linked_epoch;
    uint32_t weight; /* In the placement, out of about BPSR_WHOLE_JOB. */
    double due;      /* The fraction that it should have. */
    bool has_neighbours, is_unreachable, is_awaited, is_late, is_newcomer, is_draining, is_refused,
        has_drained;
    bool is_unasked; /* A rank that can't serve before the start. */
    bool is_gone;    /* A rank that has left, and hung up. */
    /* A lost server's seat is the placer's own, and stays until others have its part. */
    bool is_lost, is_flushed;
    bool owes_cut;
    uint64_t cut_lanes; /* Of the server that is being flushed, those that this rank had dialled. */
    uint64_t stored_bytes, busiest_bytes, capacity_bytes;
    struct bpsr_speed_estimate {
        bool is_measured;
        bool is_growing; /* Its share is on trial. */
        double share,
            good_share; /* In percent of a worker's link. It has kept up with the second. */
        int64_t rest_ns, next_try_ns;
        struct bpsr_lane_rate latest;
        int64_t stalled_ns;
        struct bpsr_samples rates; /* Since the weights changed. */
    } speed;
};

struct bpsr_placer_handler {
    void (*send)(struct bpsr_seat *seat, const struct bpsr_frame *frame, const void *body);
    /* Every node has been sent START. */
    void (*started)(struct bpsr_placer *placer);
    /* The last word about a server. With NULL it has drained. Otherwise the job goes on without
     * it. */
    void (*released)(struct bpsr_seat *server, const struct bpsr_fault *why);
    /* Before the start: one node can't dial another, and there is no way round that. */
    void (*unreachable)(struct bpsr_seat *reporter, struct bpsr_seat *target,
                        const struct bpsr_fault *fault);
    /* The job can't go on, whoever its members are. */
    void (*failed)(struct bpsr_placer *placer, const struct bpsr_fault *fault);
};

struct bpsr_placer {
    /* The owner zeroes it, and sets these. What the roster points to must outlast it. */
    struct bpsr_core *core;
    const struct bpsr_log *log;
    const struct bpsr_placer_handler *handler;
    struct bpsr_roster roster; /* job, size, machine_count, machine_of and host_names. */
    int32_t partition_bytes;   /* As the nodes agree; BPSR_UNSET for the default. */
    int32_t default_share;     /* For servers that name none; BPSR_UNSET has traffic decide. */
    int64_t patience_ns;       /* For a server, when nobody is left to sum. */
    bool shares_servers;       /* Other jobs may use them too. */

    /* The placer sets this, and the owner may read it. */
    uint32_t seat_count; /* One more than the highest number. */

    struct bpsr_seat **seats;
    struct bpsr_seat **listed; /* In the placement's order. NULL for one that has been lost. */
    uint32_t listed_count;
    enum {
        BPSR_PLACER_GATHERING,
        BPSR_PLACER_LINKING,
        BPSR_PLACER_STEADY,
        BPSR_PLACER_MOVING, /* Partitions go to their new lanes. */
        BPSR_PLACER_HANDING_OVER,
        BPSR_PLACER_INVENTORY, /* A hand-over that only tells how much state there is. */
        BPSR_PLACER_RESTORING,
    } state;
    uint32_t epoch, next_lane, awaited, ranks_linked, ranks_left, local_lanes, server_count;
    bool sums_locally, dials_far, avoids_workers, has_leavers;
    bool must_place, must_repeat, is_on_target;
    bool must_restore, restores; /* Weights: in a later epoch, and in this one. */
    bool is_resuming, may_lack_contributions;
    struct bpsr_flush {
        struct bpsr_seat *server; /* NULL unless one is running. */
        uint32_t awaited;
        struct bpsr_map known;
        struct bpsr_gathered **results;
        size_t count, capacity, bytes;
    } flush;
    struct bpsr_timer review, despair;
    int64_t begun_ns, inventory_ended_ns, inventory_ns, rest_until_ns;
    double step_bytes, moving_bytes; /* Of state: the most for one remapping, and this one's. */
    struct bpsr_rates {
        struct bpsr_samples link;     /* A worker's. */
        int64_t rest_ns, next_try_ns; /* Of the ranks in the servers' place. */
    } rates;
};

/* seats has the ranks in order, and then the servers. The array itself is not kept. */
void bpsr_placer_start(struct bpsr_placer *placer, struct bpsr_seat *const *seats, uint32_t count);

/* In place of that, for a job that another scheduler had placed so. seats is by number, and a
 * server that it lacks is lost. */
void bpsr_placer_resume(struct bpsr_placer *placer, struct bpsr_seat *const *seats,
                        const struct bpsr_placement *placement, uint32_t epoch);

/* Frees what it holds. No handler runs from then on. Harmless if it never started. */
void bpsr_placer_stop(struct bpsr_placer *placer);

/* NULL if nobody has that number. */
struct bpsr_seat *bpsr_placer_seat(const struct bpsr_placer *placer, uint32_t number);

/* A server that comes at any time after bpsr_placer_start. It gets a share once every machine has
 * dialled it. */
void bpsr_placer_add(struct bpsr_placer *placer, struct bpsr_seat *server);

/* Moves the server's share and state elsewhere, and releases it. While that can't be done the
 * server serves on, and is told why with WAITING. May be called again. */
void bpsr_placer_drain(struct bpsr_seat *server);

/* For a server that has failed, or has reported a broken lane. True if the job goes on without it,
 * and has let go of its seat, with no call to released. */
bool bpsr_placer_lose(struct bpsr_seat *server);

/* A rank has sent LEAVE; it then follows no more placements; and it hangs up. */
void bpsr_placer_note_leaver(struct bpsr_seat *rank);
void bpsr_placer_note_parted(struct bpsr_seat *rank);
void bpsr_placer_note_gone(struct bpsr_seat *rank);

/* Any frame of the node's that is not the owner's. False if it is malformed or out of turn. */
bool bpsr_placer_frame(struct bpsr_seat *seat, const struct bpsr_frame *frame,
                       struct bpsr_codec *body);

/* Before the start: a node that it is waiting for, or NULL. */
struct bpsr_seat *bpsr_placer_awaited(const struct bpsr_placer *placer);

struct bpsr_seat_name {
    char text[224];
};

/* Such as "rank 3 (node3, 192.0.2.7, pid 4242)" or "server 0 (...)". */
struct bpsr_seat_name bpsr_seat_name(const struct bpsr_seat *seat);

#endif
