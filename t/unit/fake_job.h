/* A real placer with made-up nodes, links and time. The nodes answer as honest ones do, and stop
 * the test if the placer breaks its side of the protocol, loses a record or overfills a server. */
#ifndef BPSR_TEST_FAKE_JOB_H
#define BPSR_TEST_FAKE_JOB_H

#include "support.h"

#include "sched/placement.h"
#include "sched/placer.h"

enum {
    MOST_FAKE_NODES = 32,
    FAKE_RECORDS = 2048,
    MOST_FAKE_PARTITIONS = 1024,
};

struct fake_node {
    struct bpsr_seat seat;
    struct bpsr_application application;

    /* A test may set these. */
    double speed;         /* Of its link, as a multiple of a worker's. */
    int64_t stall_end_ns; /* Until then its link carries nothing, as after a lost packet. */
    uint64_t memory_bytes;
    uint32_t cores;
    enum {
        DIALS_SUCCEED,
        DIALS_HANG,
        DIALS_FAIL,
        DIALS_FAIL_NEARBY, /* Only at its abstract socket. */
    } dials;

    /* What it has been told. */
    struct bpsr_roster roster; /* Without its arrays. */
    bool is_started, is_released;
    struct bpsr_fault dismissal, warning;
    uint32_t warnings;

    bool is_gone, owes_service, owes_ready, owes_linked, has_had_weight;
    struct bpsr_frame hand_over;
    int64_t handed_over_ns; /* 0 unless it is a courier. */

    /* Its part of the step that is running, as rank 0 sees it. */
    uint32_t partitions_left;
    int64_t window_bytes;
    double bytes_done, unanswered_bytes, rate;
    struct bpsr_lane_rate meter;
};

struct fake_job {
    struct bpsr_placer placer;
    struct fake_node nodes[MOST_FAKE_NODES];
    uint32_t node_count, machine_of[MOST_FAKE_NODES];

    /* A test may set these. With a tensor, the ranks push and pull it after each pause. */
    uint64_t tensor_bytes;
    int64_t pause_ns;
    double link_bytes_per_second; /* A worker's. It begins as 500 Mbit/s. */

    /* What has happened. A test may zero the numbers. */
    bool is_started;
    struct bpsr_fault fault;
    struct fake_node *unreachable;
    uint32_t remaps;                            /* Placements that changed a weight. */
    uint64_t carried_bytes, most_carried_bytes; /* In all, and in one epoch. */
    uint32_t steps;
    int64_t stepping_ns, longest_step_ns;

    uint32_t epoch;
    bool is_settled;
    struct bpsr_placement placement;
    struct bpsr_plan plan;
    uint64_t record_bytes, epoch_carried_bytes;
    uint64_t busiest_bytes; /* What each lane says of itself. */
    uint32_t lane_of_record[FAKE_RECORDS];

    struct bpsr_id call;
    struct bpsr_cut cut;
    struct fake_node *summers[MOST_FAKE_PARTITIONS]; /* NULL for one that is done. */
    uint32_t partitions_left, reported_epoch;
    int64_t step_begun_ns, next_step_ns, next_report_ns;
};

/* An entry for a table of tests. The test takes a new fake_job, and runs on a reactor, so it checks
 * with REQUIRE. */
struct fake_test {
    void (*run)(struct fake_job *job);
    struct bpsr_core *core;
};
void run_fake_test(void **state);
/* clang-format off */
#define WITH_FAKE_JOB(test) {#test, run_fake_test, NULL, NULL, &(struct fake_test){.run = (test)}}
/* clang-format on */

/* Comes first. Rank r is nodes[r], on machine r % machines. */
void add_ranks(struct fake_job *job, uint32_t machines, uint32_t ranks_each);

/* On a spare machine. Once the placer has started, it is a newcomer. */
struct fake_node *add_server(struct fake_job *job, double speed);

/* Starts the placer, and passes the time that a start takes. */
void start_placer(struct fake_job *job);
void pass_time(struct fake_job *job, double seconds);

/* A node sends at most one frame in a tick. */
void pass_ticks(struct fake_job *job, int ticks);

/* Gives the servers so much state, spread evenly over the positions. */
void store_state(struct fake_job *job, uint64_t bytes);
uint64_t bytes_stored_on(const struct fake_node *node);

/* The first says whether the job can do without it. */
bool lose_server(struct fake_node *server);
void leave(struct fake_node *rank);

/* By the last placement. */
bool is_listed(const struct fake_node *node);
double fraction_on(const struct fake_node *node);
double fraction_on_ranks(const struct fake_job *job);

#endif
