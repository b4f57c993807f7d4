#include "worker/board/board.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "reactor/memfd.h"

enum {
    /* A table is never given back, since no member knows when the others have done with it. Only
     * the pages that are used take memory. */
    CHAIRS_PER_RANK = 32,
    MOST_RANKS = 512,
    MOST_TABLES = MOST_RANKS * CHAIRS_PER_RANK / 2,
    SIZE_BITS = 0xff,
};

struct bpsr_board_head {
    _Atomic uint64_t cpus[BPSR_MAX_CPUS / 64]; /* Those that some rank may run on. */
    _Atomic uint32_t cpu_count;
    _Atomic uint8_t attendance[MOST_RANKS];
    /* Filled from the start, each with a group's identity and its size. Chairs follow in turn. */
    _Atomic uint64_t directory[MOST_TABLES];
    struct {
        _Alignas(128) struct bpsr_event_count count;
    } events[MOST_TABLES];
    struct bpsr_chair chairs[];
};

static uint32_t chair_count(const struct bpsr_board *board) {
    return board->context->local_ranks.count * CHAIRS_PER_RANK;
}

static size_t board_bytes(const struct bpsr_board *board) {
    return sizeof(struct bpsr_board_head) + sizeof(struct bpsr_chair) * chair_count(board);
}

static bool is_wanted(const struct bpsr_context *context) {
    return context->settings.board && context->settings.shared_memory &&
           context->local_ranks.count > 1 && context->local_ranks.count <= MOST_RANKS;
}

/* ---- Tables ---- */

struct place {
    int32_t table; /* -1 if the board is full. */
    uint32_t first_chair;
};

static struct place find_place(const struct bpsr_board *board, struct bpsr_id group,
                               uint32_t size) {
    uint64_t wanted = (group.low & ~(uint64_t)SIZE_BITS) | size;
    for (struct place place = {0}; place.first_chair + size <= chair_count(board); place.table++) {
        uint64_t entry = 0;
        if (atomic_compare_exchange_strong(&board->head->directory[place.table], &entry, wanted) ||
            entry == wanted)
            return place;
        place.first_chair += entry & SIZE_BITS;
    }
    return (struct place){.table = -1};
}

/* group may be NULL. False without the memory. */
static bool make_table(const struct bpsr_board *board, const bpsr_group *group,
                       struct bpsr_table **made) {
    const struct bpsr_context *context = board->context;
    const struct bpsr_locale *locale = group != NULL ? group->locale : context->locale;
    uint32_t size = locale->local.part_count;
    if (board->head == NULL || !locale->is_whole || size < 2 || size > BPSR_MOST_AT_TABLE)
        return true;
    struct place place = find_place(board, bpsr_group_id(group), size);
    if (place.table < 0)
        return true;
    struct bpsr_table *table = *made = malloc(sizeof *table + size * sizeof *table->members);
    if (table == NULL)
        return false;
    *table =
        (struct bpsr_table){&board->states[place.table], &board->head->events[place.table].count,
                            group != NULL ? group->rank : context->roster.node, size};
    for (uint32_t i = 0; i < size; i++)
        table->members[i] =
            (struct bpsr_sitter){&board->head->chairs[place.first_chair + i],
                                 &board->head->attendance[locale->local_indices[i]],
                                 (uint32_t)bpsr_group_rank_of(group, locale->order[i])};
    return true;
}

bool bpsr_board_lay_table(const struct bpsr_board *board, bpsr_group *group) {
    return make_table(board, group, &group->table);
}

static uint64_t entry_at(const struct bpsr_board *board, uint32_t table) {
    return board->head != NULL && table < chair_count(board) / 2 ? board->head->directory[table]
                                                                 : 0;
}

void bpsr_board_fail_group(const struct bpsr_board *board, struct bpsr_id group) {
    for (uint32_t table = 0; entry_at(board, table) != 0; table++) {
        if ((entry_at(board, table) ^ group.low) <= SIZE_BITS) {
            board->states[table].has_failed = true;
            bpsr_event_count_notify(&board->head->events[table].count);
        }
    }
}

/* ---- Attending ---- */

enum bpsr_eagerness bpsr_board_eagerness(const struct bpsr_board *board) {
    uint32_t ranks = board->context->local_ranks.count;
    if (board->allowance.quota < ranks)
        return BPSR_SLEEPS;
    return atomic_load_explicit(&board->head->cpu_count, memory_order_relaxed) < ranks ? BPSR_YIELDS
                                                                                       : BPSR_SPINS;
}

static void add_cpus(const struct bpsr_board *board) {
    for (size_t i = 0; i < BPSR_COUNT(board->allowance.cpus); i++) {
        uint64_t own = board->allowance.cpus[i];
        board->head->cpu_count +=
            __builtin_popcountll(own & ~atomic_fetch_or(&board->head->cpus[i], own));
    }
}

void bpsr_board_make(struct bpsr_board *board) {
    if (is_wanted(board->context) && board->context->local_ranks.own_index == 0)
        board->fd = (int)bpsr_max(bpsr_memfd_create(board_bytes(board)), -1);
}

void bpsr_board_attend(struct bpsr_board *board) {
    const struct bpsr_context *context = board->context;
    if (board->fd < 0 || !is_wanted(context) || !context->sums_locally ||
        (board->states = calloc(chair_count(board) / 2, sizeof *board->states)) == NULL ||
        (board->head = bpsr_memfd_map(board->fd, board_bytes(board), PROT_READ | PROT_WRITE)) ==
            NULL)
        return;
    if (!make_table(board, NULL, &board->world)) {
        bpsr_memfd_unmap(board->head, board_bytes(board));
        board->head = NULL;
        return;
    }
    add_cpus(board);
    board->head->attendance[context->local_ranks.own_index] = BPSR_BOARD_PRESENT;
}

void bpsr_board_leave(struct bpsr_board *board, bool has_failed) {
    if (board->head == NULL)
        return;
    board->head->attendance[board->context->local_ranks.own_index] =
        has_failed ? BPSR_BOARD_FAILED : BPSR_BOARD_LEFT;
    for (uint32_t table = 0; entry_at(board, table) != 0; table++)
        bpsr_event_count_notify(&board->head->events[table].count);
}

void bpsr_board_init(struct bpsr_board *board, const struct bpsr_context *context) {
    *board = (struct bpsr_board){.context = context, .fd = -1};
    bpsr_host_allowance(&board->allowance);
}

void bpsr_board_destroy(struct bpsr_board *board) {
    if (board->head != NULL)
        bpsr_memfd_unmap(board->head, board_bytes(board));
    if (board->fd >= 0)
        bpsr_memfd_close(board->fd);
    free(board->states);
    free(board->world);
}
