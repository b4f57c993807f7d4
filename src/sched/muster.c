/* Makes a generation of the lobby's guests: who is in it, in which order, and from which step. */
#include "sched/elastic.h"

#include <inttypes.h>

static bool is_survivor(const struct bpsr_node *guest) {
    return guest->guest.ticket.generation > 0;
}

/* ---- Counting ---- */

static bool shares_machine(const struct bpsr_node *node, const struct bpsr_node *guest) {
    return bpsr_node_is_worker(node) && node->guest.job == guest->guest.job &&
           bpsr_id_equal(node->applicant.join.machine, guest->applicant.join.machine);
}

/* A rank admitted ahead of its machine's others would get one of their local ranks, and with it
 * their device. */
void bpsr_muster_note(struct bpsr_node *guest) {
    const struct bpsr_sched *sched = guest->sched;
    int32_t present = 0;
    BPSR_LIST_EACH (each, &sched->nodes) {
        const struct bpsr_node *node = BPSR_CONTAINER(each, struct bpsr_node, in_sched);
        present += (node->admitted || node->guest.waits) && bpsr_node_is_open(node) &&
                   shares_machine(node, guest);
    }
    if (present < guest->applicant.join.local_size)
        return;
    BPSR_LIST_EACH (each, &sched->lobby.guests) {
        bpsr_guest_at(each)->guest.is_ready |= shares_machine(bpsr_guest_at(each), guest);
    }
}

struct bpsr_turnout bpsr_muster_count(const struct bpsr_sched *sched,
                                      const struct bpsr_sched_job *job) {
    struct bpsr_turnout turnout = {.step = BPSR_NO_STEP};
    BPSR_LIST_EACH (each, &sched->lobby.guests) {
        const struct bpsr_node *guest = bpsr_guest_at(each);
        const struct bpsr_join *join = &guest->applicant.join;
        if (!bpsr_guest_is_for(guest, job))
            continue;
        if (!bpsr_node_is_worker(guest)) {
            turnout.servers++;
            continue;
        }
        turnout.full_size = (uint32_t)bpsr_max(turnout.full_size, join->size);
        if (join->size == BPSR_UNSET)
            turnout.full_machines = (uint32_t)bpsr_max(turnout.full_machines, join->machine_count);
        turnout.full_servers = (uint32_t)bpsr_max(turnout.full_servers, join->server_count);
        if (!guest->guest.is_ready)
            continue;
        ++*(is_survivor(guest) ? &turnout.survivors : &turnout.newcomers);
        turnout.machines += join->local_rank <= 0;
        turnout.can_sum |= join->may_serve != 0;
        turnout.step = bpsr_max(turnout.step, guest->guest.ticket.step);
    }
    return turnout;
}

/* ---- Seating ---- */

struct seat {
    struct bpsr_node *guest;
    struct bpsr_join join; /* As it came. */
    int64_t order[4];
};

/* Survivors keep their order, newcomers follow in their launchers', and servers come last. */
static struct seat make_seat(struct bpsr_node *guest, uint32_t arrival) {
    const struct bpsr_join *join = &guest->applicant.join;
    struct seat seat = {guest, *join, {2, 0, 0, arrival}};
    if (is_survivor(guest)) {
        seat.order[0] = 0;
        seat.order[1] = guest->guest.ticket.rank;
    } else if (bpsr_node_is_worker(guest)) {
        seat.order[0] = 1;
        seat.order[1] = join->rank != BPSR_UNSET ? join->rank : join->machine_id;
        seat.order[2] = join->local_rank;
    }
    return seat;
}

static int by_seniority(const void *a, const void *b) {
    const int64_t *first = ((const struct seat *)a)->order;
    const int64_t *second = ((const struct seat *)b)->order;
    for (size_t i = 0; i < BPSR_COUNT(((const struct seat *)a)->order); i++) {
        if (first[i] != second[i])
            return first[i] < second[i] ? -1 : 1;
    }
    return 0;
}

/* A replacement may claim the local rank of a survivor. Its machine's ranks are then counted. */
static bool repeats_local_rank(const struct seat *seats, uint32_t rank) {
    for (uint32_t other = 0; other < rank; other++) {
        if (seats[other].join.local_rank == seats[rank].join.local_rank &&
            shares_machine(seats[other].guest, seats[rank].guest))
            return true;
    }
    return false;
}

/* The launchers' ranks and counts describe a job that is no more. */
static void renumber(struct seat *seats, uint32_t count, uint32_t size) {
    for (uint32_t number = 0; number < count; number++) {
        struct bpsr_join *join = &seats[number].guest->applicant.join;
        join->machine_id = join->machine_count = join->server_count = BPSR_UNSET;
        join->rank = number < size ? (int32_t)number : BPSR_UNSET;
        join->size = number < size ? (int32_t)size : BPSR_UNSET;
        if (number >= size || !repeats_local_rank(seats, number))
            continue;
        for (uint32_t rank = 0; rank < size; rank++) {
            if (shares_machine(seats[rank].guest, seats[number].guest))
                seats[rank].guest->applicant.join.local_size = BPSR_UNSET;
        }
    }
}

static void unseat(struct bpsr_sched *sched, const struct seat *seats, uint32_t count) {
    bpsr_assembly_init(&sched->assembly, &sched->lobby.terms);
    for (uint32_t number = 0; number < count; number++) {
        seats[number].guest->applicant.join = seats[number].join;
    }
}

static bool assemble(struct bpsr_sched *sched, struct seat *seats, uint32_t count, uint32_t size) {
    struct bpsr_fault fault;
    renumber(seats, count, size);
    for (uint32_t number = 0; number < count; number++) {
        struct bpsr_node *guest = seats[number].guest;
        if (bpsr_assembly_admit(&sched->assembly, &guest->applicant, &fault) == 0)
            continue;
        bpsr_log(sched->log, BPSR_LOG_WARNING, "turned a node away (%s): %s",
                 guest->applicant.origin, fault.text);
        unseat(sched, seats, count);
        bpsr_lobby_dismiss(guest, &fault);
        return false;
    }
    return true;
}

static struct bpsr_seal seal_generation(const struct bpsr_sched *sched, const struct seat *seats,
                                        uint32_t size) {
    struct bpsr_seal seal = {.step = BPSR_NO_STEP, .number = sched->lobby.lineage.seal.number + 1};
    for (uint32_t rank = 0; rank < size; rank++) {
        if (seats[rank].guest->guest.ticket.step > seal.step) {
            seal.step = seats[rank].guest->guest.ticket.step;
            seal.holder = rank;
        }
    }
    for (uint32_t rank = 0; rank < size; rank++) {
        int64_t step = seats[rank].guest->guest.ticket.step;
        seal.behind += rank != seal.holder && (step != seal.step || step == BPSR_NO_STEP);
    }
    return seal;
}

static void begin_generation(struct bpsr_sched *sched, const struct seat *seats, uint32_t count,
                             uint32_t size) {
    struct bpsr_lineage *lineage = &sched->lobby.lineage;
    struct bpsr_seal seal = seal_generation(sched, seats, size);
    bool is_stuck = lineage->was_parted && seal.step <= lineage->seal.step;
    *lineage = (struct bpsr_lineage){.seal = seal, .is_stuck = is_stuck};
    uint8_t body[sizeof seal];
    struct bpsr_codec codec = bpsr_writer(body, sizeof body);
    bpsr_code_seal(&codec, &seal);
    for (uint32_t number = 0; number < count; number++) {
        struct bpsr_node *node = seats[number].guest;
        bpsr_lobby_call(node);
        node->admitted = true;
        if (number < size)
            bpsr_link_send(&node->link,
                           &(struct bpsr_frame){.kind = BPSR_FRAME_GENERATION,
                                                .length = codec.used,
                                                .value = number},
                           body);
    }
    char from[48] = "";
    if (seal.step != BPSR_NO_STEP)
        snprintf(from, sizeof from, ", and goes on from step %" PRId64, seal.step);
    bpsr_log(sched->log, BPSR_LOG_NOTICE, "generation %u has %u rank%s and %u server%s%s",
             seal.number, size, bpsr_plural(size), count - size, bpsr_plural(count - size), from);
    bpsr_sched_start_clock(sched);
    bpsr_startup_begin(sched);
}

void bpsr_muster(struct bpsr_sched *sched) {
    const struct bpsr_sched_job *job = sched->lobby.elastic_job;
    struct bpsr_turnout turnout = bpsr_muster_count(sched, job);
    uint32_t size = turnout.survivors + turnout.newcomers, count = 0;
    struct seat *seats = calloc(bpsr_max(size + turnout.servers, 1), sizeof *seats);
    if (seats == NULL) {
        bpsr_sched_fail_for_memory(sched);
        return;
    }
    BPSR_LIST_EACH (each, &sched->lobby.guests) {
        struct bpsr_node *guest = bpsr_guest_at(each);
        if ((guest->guest.is_ready && guest->guest.job == job) || !bpsr_node_is_worker(guest)) {
            seats[count] = make_seat(guest, count);
            count++;
        }
    }
    qsort(seats, count, sizeof *seats, by_seniority);
    if (size > BPSR_MAX_RANKS)
        bpsr_lobby_dismiss(seats[size - 1].guest,
                           &(struct bpsr_fault){.status = BPSR_ERR_CONFIG,
                                                .text = "the job has no room for a rank"});
    else if (assemble(sched, seats, count, size))
        begin_generation(sched, seats, count, size);
    free(seats);
}
