#include "net/report.h"

#include <stdlib.h>

#include "base/util.h"

static bool repeats(const struct bpsr_reported_wait *wait, const struct bpsr_reported_wait *other) {
    return other->late_count == wait->late_count &&
           memcmp(other->late, wait->late, sizeof wait->late) == 0;
}

/* The higher, the sooner it is given up. */
static int64_t dispensability(const struct bpsr_reported_wait *wait,
                              const struct bpsr_reported_wait *waits, uint32_t count) {
    int64_t youth = -bpsr_clamp(wait->waited_ns, 0, INT64_MAX / 2);
    for (const struct bpsr_reported_wait *other = waits; other < waits + count; other++) {
        if (other != wait && other->waited_ns >= wait->waited_ns && repeats(wait, other))
            return youth + INT64_MAX;
    }
    return youth;
}

void bpsr_waits_add(struct bpsr_reported_wait *waits, uint32_t *count, uint32_t capacity,
                    const struct bpsr_reported_wait *wait) {
    if (*count < capacity) {
        waits[(*count)++] = *wait;
        return;
    }
    struct bpsr_reported_wait *victim = NULL;
    int64_t highest = dispensability(wait, waits, capacity);
    for (struct bpsr_reported_wait *each = waits; each < waits + capacity; each++) {
        int64_t own = dispensability(each, waits, capacity);
        if (own > highest) {
            highest = own;
            victim = each;
        }
    }
    if (victim != NULL)
        *victim = *wait;
}

/* Counted, so that a later version can add more. */
static void code_counters(struct bpsr_codec *codec, struct bpsr_counters *counters) {
    const void *bytes = counters;
    uint16_t length = sizeof *counters;
    BPSR_CODE(codec, length);
    bpsr_code_view(codec, &bytes, length);
    if (!codec->writing && !codec->bad)
        memcpy(counters, bytes, length < sizeof *counters ? length : sizeof *counters);
}

static void code_count(struct bpsr_codec *codec, uint32_t *count, uint32_t most) {
    BPSR_CODE(codec, *count);
    codec->bad |= *count > most;
    if (codec->bad && !codec->writing)
        *count = 0;
}

void bpsr_code_report(struct bpsr_codec *codec, struct bpsr_report *report) {
    if (!codec->writing)
        memset(report, 0, sizeof *report);
    BPSR_CODE(codec, report->clock_ns);
    BPSR_CODE(codec, report->reactors);
    BPSR_CODE(codec, report->operations);
    BPSR_CODE(codec, report->operation_bytes);
    BPSR_CODE(codec, report->operations_in_flight);
    BPSR_CODE(codec, report->held_bytes);
    code_counters(codec, &report->counters);
    code_count(codec, &report->wait_count, BPSR_MOST_REPORTED);
    for (uint32_t i = 0; i < report->wait_count; i++) {
        struct bpsr_reported_wait *wait = &report->waits[i];
        BPSR_CODE(codec, wait->operation);
        BPSR_CODE(codec, wait->waited_ns);
        BPSR_CODE(codec, wait->description);
        code_count(codec, &wait->late_count, BPSR_MAX_RANKS);
        BPSR_CODE(codec, wait->late);
    }
    code_count(codec, &report->call_count, BPSR_MOST_REPORTED);
    for (uint32_t i = 0; i < report->call_count; i++) {
        struct bpsr_reported_call *call = &report->calls[i];
        BPSR_CODE(codec, call->operation);
        BPSR_CODE(codec, call->waited_ns);
        BPSR_CODE(codec, call->description);
        BPSR_CODE_TEXT(codec, call->label);
    }
    code_count(codec, &report->delay_count, BPSR_MOST_DELAYS);
    bpsr_code_bytes(codec, report->delays, report->delay_count * sizeof *report->delays);
}

void bpsr_code_question(struct bpsr_codec *codec, struct bpsr_question *question) {
    BPSR_CODE(codec, question->name);
    BPSR_CODE(codec, question->host);
    BPSR_CODE(codec, question->process);
    BPSR_CODE(codec, question->serial);
}

static void code_listed_job(struct bpsr_codec *codec, struct bpsr_listed_job *job) {
    BPSR_CODE(codec, job->serial);
    BPSR_CODE(codec, job->workers);
    BPSR_CODE(codec, job->is_running);
    BPSR_CODE_TEXT(codec, job->name.text);
    BPSR_CODE_TEXT(codec, job->awaited);
}

static void code_losses(struct bpsr_codec *codec, struct bpsr_losses *losses) {
    BPSR_CODE(codec, losses->counts);
    code_count(codec, &losses->listed, BPSR_COUNT(losses->latest));
    for (uint32_t i = 0; i < losses->listed; i++) {
        BPSR_CODE(codec, losses->latest[i].clock_ns);
        BPSR_CODE_TEXT(codec, losses->latest[i].text);
    }
}

void bpsr_code_overview(struct bpsr_codec *codec, struct bpsr_overview *overview) {
    BPSR_CODE(codec, overview->has_job);
    code_listed_job(codec, &overview->job);
    code_losses(codec, &overview->losses);
    BPSR_CODE(codec, overview->other_count);
    for (uint32_t i = 0; i < bpsr_overview_listed(overview); i++)
        code_listed_job(codec, &overview->others[i]);
    code_count(codec, &overview->node_count, BPSR_MAX_RANKS + BPSR_MAX_SERVERS);
    if (!codec->writing)
        overview->nodes = calloc(overview->node_count + 1, sizeof *overview->nodes);
    codec->bad |= overview->nodes == NULL;
    for (uint32_t i = 0; !codec->bad && i < overview->node_count; i++) {
        struct bpsr_listed_node *node = &overview->nodes[i];
        BPSR_CODE(codec, node->role);
        BPSR_CODE(codec, node->number);
        BPSR_CODE(codec, node->machine);
        BPSR_CODE(codec, node->serves);
        BPSR_CODE(codec, node->has_left);
        BPSR_CODE(codec, node->process);
        BPSR_CODE(codec, node->awaited_ns);
        BPSR_CODE_TEXT(codec, node->host_name);
        BPSR_CODE_TEXT(codec, node->address);
    }
}
