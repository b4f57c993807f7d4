/* The memory in which the ranks of one machine meet without their reactors. Each group that lies
 * within the machine has a table there, with a chair for each member. On core 0, unless noted. */
#ifndef BPSR_WORKER_BOARD_H
#define BPSR_WORKER_BOARD_H

#include "base/host.h"
#include "reactor/vigil.h"
#include "worker/objects/group.h"

enum {
    BPSR_MOST_AT_TABLE = 64,
    BPSR_CELL_BYTES = 128 * 1024,
    BPSR_TRAY_BYTES = 512 * 1024,
    BPSR_FEW_BYTES = 24,
};

/* What one member shows the others in one step. Only the stamp is ever written by another. */
struct bpsr_cell {
    _Alignas(128) _Atomic uint64_t stamp;
    _Atomic uint64_t digest, balance;
    _Atomic int64_t called_ns;
    _Atomic uint32_t step, step_count;
    uint8_t few[BPSR_FEW_BYTES]; /* They come with the cache line that says that they are there. */
    uint8_t data[BPSR_CELL_BYTES];
};

struct bpsr_chair {
    struct bpsr_cell cells[2];
    _Alignas(4096) uint8_t tray[BPSR_TRAY_BYTES]; /* A slice for each other member; see steps.c. */
};

enum bpsr_attendance {
    BPSR_BOARD_ABSENT,
    BPSR_BOARD_PRESENT,
    BPSR_BOARD_LEFT,
    BPSR_BOARD_FAILED, /* With the job, so the others will hear why. */
};

/* This rank's own record of a table, which all its handles of the group share. */
struct bpsr_table_state {
    uint64_t round; /* Counts the group's collectives, wherever they ran. */
    uint32_t step;  /* Counts those that were taken here. */
    bool are_slices_swapped;
    atomic_bool has_failed;
};

/* One handle's view. It never changes. */
struct bpsr_table {
    struct bpsr_table_state *state;
    struct bpsr_event_count *events;
    uint32_t rank, size;
    struct bpsr_sitter {
        struct bpsr_chair *chair;
        const _Atomic uint8_t *attendance;
        uint32_t summand; /* The member that has this place in a sum. */
    } members[];
};

struct bpsr_board {
    const struct bpsr_context *context;
    struct bpsr_allowance allowance;
    int fd; /* Or -1. The machine's first rank makes it, and links to that rank bring it. */
    struct bpsr_board_head *head; /* NULL unless this rank attends. */
    struct bpsr_table_state *states;
    struct bpsr_table *world;
};

/* On a caller's thread. Destroying follows once the reactors have stopped. */
void bpsr_board_init(struct bpsr_board *board, const struct bpsr_context *context);
void bpsr_board_destroy(struct bpsr_board *board);

/* When the roster has come, and when the job starts. A rank for which either fails stays absent,
 * and its machine's calls go through the reactors. */
void bpsr_board_make(struct bpsr_board *board);
void bpsr_board_attend(struct bpsr_board *board);

/* For good. It wakes those that wait for this rank. */
void bpsr_board_leave(struct bpsr_board *board, bool has_failed);

/* Any thread, once the job has started. Gives the group its table, from malloc, if it is entitled
 * to one and the board has room: all members come to the same answer. False without the memory. */
bool bpsr_board_lay_table(const struct bpsr_board *board, bpsr_group *group);

void bpsr_board_fail_group(const struct bpsr_board *board, struct bpsr_id group);

/* Any thread, for a rank that attends. */
enum bpsr_eagerness bpsr_board_eagerness(const struct bpsr_board *board);

#endif
