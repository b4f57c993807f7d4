#include "server/census.h"

#include "net/team.h"
#include "server/slot.h"

enum {
    MOST_SLOTS_SEEN = 16384, /* The oldest; the core has sums to make. */
    MOST_DELAYS_PER_CORE = 32,
};

static void add_slots(struct bpsr_report *report, const struct bpsr_slots *slots) {
    report->held_bytes += (uint64_t)slots->held_bytes;
    uint32_t seen = 0;
    BPSR_LIST_EACH (node, &slots->all) {
        const struct bpsr_slot *slot = BPSR_CONTAINER(node, struct bpsr_slot, all);
        if (++seen > MOST_SLOTS_SEEN)
            return;
        if (slot->home == NULL || slot->absent == 0)
            continue;
        struct bpsr_reported_wait wait = {.operation = slot->by_id.id,
                                          .waited_ns = slots->core->now_ns - slot->home->opened_ns,
                                          .description = slot->terms.description};
        BPSR_EACH_PART (part, slot) {
            if (part->presence == BPSR_ABSENT && wait.late_count++ < BPSR_MOST_NAMED_LATE)
                wait.late[wait.late_count - 1] = part->rank;
        }
        bpsr_waits_add(report->waits, &report->wait_count, BPSR_MOST_REPORTED, &wait);
    }
}

/* What finds no room waits for the next report. */
static void take_delays(struct bpsr_report *report, struct bpsr_slots *slots) {
    for (int taken = 0; taken < MOST_DELAYS_PER_CORE; taken++) {
        uint32_t longest = 0, place = 0;
        for (uint32_t rank = 1; rank < slots->ranks->size; rank++)
            longest = slots->awaited_ns[rank] > slots->awaited_ns[longest] ? rank : longest;
        while (place < report->delay_count && report->delays[place].rank != longest)
            place++;
        if (slots->awaited_ns[longest] == 0 || place == BPSR_MOST_DELAYS)
            return;
        report->delay_count += place == report->delay_count;
        report->delays[place].rank = longest;
        report->delays[place].awaited_ns += (uint64_t)slots->awaited_ns[longest];
        slots->awaited_ns[longest] = 0;
    }
}

static void go_on(struct bpsr_mail *mail);

static void visit(struct bpsr_mail *mail) {
    struct bpsr_census *census = BPSR_CONTAINER(mail, struct bpsr_census, mail);
    struct bpsr_core *core = census->core;
    core->counters.pool_bytes = core->pool.mapped_bytes;
    uint64_t summed_bytes = census->report.counters.summed_bytes;
#define ADD_COUNTER(name) census->report.counters.name += core->counters.name;
    /* A team may not learn of the others' traffic. */
    if (census->server->tenancy == NULL || bpsr_team_is_none(census->server->credentials.team)) {
        BPSR_COUNTERS(ADD_COUNTER)
    }
#undef ADD_COUNTER
    if (census->slots != NULL) {
        census->report.counters.summed_bytes =
            census->server->tenancy != NULL /* A core's count has every tenant's. */
                ? summed_bytes + census->slots->summed_bytes
                : census->report.counters.summed_bytes;
        add_slots(&census->report, census->slots);
        take_delays(&census->report, census->slots);
    }
    census->report.reactors++;
    bpsr_mail_send(core, bpsr_first_core(core), mail, go_on);
}

/* Each visit starts from core 0, and so comes before any mail that would stop the shard. */
static void go_on(struct bpsr_mail *mail) {
    struct bpsr_census *census = BPSR_CONTAINER(mail, struct bpsr_census, mail);
    const struct bpsr_server *server = census->server;
    struct bpsr_core *first = server->member->core;
    uint32_t index = census->report.reactors;
    if (index < first->reactor->core_count) {
        census->core = &first->reactor->cores[index];
        census->slots =
            !server->stopping && index < server->shard_count ? &server->shards[index].slots : NULL;
        bpsr_mail_send(first, census->core, mail, visit);
        return;
    }
    census->running = false;
    census->report.clock_ns = first->now_ns;
    if (census->complete != NULL)
        census->complete(census);
    uint8_t body[sizeof census->report + 64];
    struct bpsr_codec codec = bpsr_writer(body, sizeof body);
    bpsr_code_report(&codec, &census->report);
    bpsr_member_send(server->member,
                     &(struct bpsr_frame){.kind = BPSR_FRAME_REPORT,
                                          .slot = server->credentials.job,
                                          .length = codec.used},
                     body);
}

void bpsr_census_take(struct bpsr_census *census) {
    if (census->running)
        return;
    census->running = true;
    memset(&census->report, 0, sizeof census->report);
    go_on(&census->mail);
}
