/* Every frame's body. The first byte of the input says which, and the rest is the body. One that is
 * accepted must be fit to use, and must be written the same after each further trip. A saved state
 * of compression is read here too. */
#include "fuzz.h"

#include "net/report.h"
#include "sched/placement.h"
#include "server/slot.h"
#include "worker/call/saved.h"

union message {
    struct bpsr_open open;
    struct bpsr_fault fault;
    struct bpsr_application application;
    struct bpsr_ticket ticket;
    struct bpsr_seal seal;
    struct bpsr_roster roster;
    struct bpsr_service service;
    struct bpsr_placement placement;
    struct bpsr_report report;
    struct bpsr_overview overview;
};

static void check_text(const char *text) {
    for (; *text != '\0'; text++)
        FUZZ_CHECK((uint8_t)*text >= ' ' && *text != 0x7f);
}

static void check_description(const struct bpsr_description *description) {
    char text[96];
    bpsr_description_format(description, text, sizeof text);
    check_text(text);
}

/* Each codes a message and, if that went well, checks it. It returns what reading allocated. */

static void *code_open(struct bpsr_codec *codec, union message *message) {
    bpsr_code_open(codec, &message->open);
    if (!codec->bad) {
        check_text(message->open.refusal);
        check_description(&message->open.description);
    }
    return NULL;
}

static void *code_fault(struct bpsr_codec *codec, union message *message) {
    bpsr_code_fault(codec, &message->fault);
    FUZZ_CHECK(message->fault.status < BPSR_PENDING);
    check_text(message->fault.text);
    return NULL;
}

static void *code_application(struct bpsr_codec *codec, union message *message) {
    bpsr_code_application(codec, &message->application);
    check_text(message->application.host_name);
    check_text(message->application.source);
    if (!codec->bad)
        check_text(bpsr_job_label(&message->application.name).text);
    return NULL;
}

static void *code_ticket(struct bpsr_codec *codec, union message *message) {
    bpsr_code_ticket(codec, &message->ticket);
    FUZZ_CHECK(codec->bad || message->ticket.step == BPSR_NO_STEP ||
               (message->ticket.step >= 0 && message->ticket.generation > 0));
    return NULL;
}

static void *code_seal(struct bpsr_codec *codec, union message *message) {
    const struct bpsr_seal *seal = &message->seal;
    bpsr_code_seal(codec, &message->seal);
    FUZZ_CHECK(codec->bad || ((int32_t)seal->number > 0 && (int32_t)seal->holder >= 0 &&
                              (int32_t)seal->behind >= 0 && seal->step >= BPSR_NO_STEP));
    return NULL;
}

static void *code_roster(struct bpsr_codec *codec, union message *message) {
    struct bpsr_roster *roster = &message->roster;
    bpsr_code_roster(codec, roster);
    for (uint32_t rank = 0; !codec->bad && rank < roster->size; rank++)
        check_text(roster->host_names[roster->machine_of[rank]].text);
    return roster->machine_of;
}

static void *code_service(struct bpsr_codec *codec, union message *message) {
    bpsr_code_service(codec, &message->service);
    check_text(bpsr_endpoint_text(&message->service.endpoint).text);
    return NULL;
}

/* The arcs must cover the positions once, and a tensor must go only to lanes that have some. */
static void check_plan(const struct bpsr_plan *plan, uint32_t partition_bytes, uint64_t lot) {
    uint64_t bytes = lot % ((uint64_t)partition_bytes * 64), covered = 0;
    for (uint32_t i = 0; i < plan->lane_count; covered = plan->lanes[i++].arc.end)
        FUZZ_CHECK(plan->lanes[i].arc.start == covered && plan->lanes[i].arc.end >= covered);
    FUZZ_CHECK(covered == BPSR_POSITIONS);
    struct bpsr_cut cut =
        bpsr_cut_bytes((struct bpsr_id){lot, mix(lot, 1)}, bytes, bytes, 2, partition_bytes);
    FUZZ_CHECK(cut.count == (bytes + cut.unit - 1) / cut.unit);
    for (uint64_t i = 0; i < cut.count; i++) {
        struct bpsr_virtual_lane lane = {bpsr_cut_position(&cut, i), {lot % 4, lot / 4 % 2}};
        struct bpsr_arc arc = plan->lanes[bpsr_plan_find(plan, lane)].arc;
        FUZZ_CHECK(arc.end > arc.start);
    }
}

static void *code_placement(struct bpsr_codec *codec, union message *message) {
    bpsr_code_placement(codec, &message->placement);
    if (!codec->bad && !codec->writing) {
        struct bpsr_plan plan;
        FUZZ_CHECK(bpsr_plan_init(&plan, &message->placement));
        check_plan(&plan, message->placement.partition_bytes,
                   mix(message->placement.dials_near, 0));
        bpsr_plan_destroy(&plan);
    }
    return message->placement.shares;
}

static void *code_report(struct bpsr_codec *codec, union message *message) {
    const struct bpsr_report *report = &message->report;
    bpsr_code_report(codec, &message->report);
    for (uint32_t i = 0; i < report->wait_count; i++)
        check_description(&report->waits[i].description);
    for (uint32_t i = 0; i < report->call_count; i++)
        check_text(report->calls[i].label);
    return NULL;
}

static void *code_overview(struct bpsr_codec *codec, union message *message) {
    const struct bpsr_overview *overview = &message->overview;
    bpsr_code_overview(codec, &message->overview);
    check_text(overview->job.awaited);
    for (uint32_t i = 0; !codec->bad && i < overview->losses.listed; i++)
        check_text(overview->losses.latest[i].text);
    for (uint32_t i = 0; !codec->bad && i < overview->node_count; i++) {
        check_text(overview->nodes[i].host_name);
        check_text(overview->nodes[i].address);
    }
    return overview->nodes;
}

typedef void *coder(struct bpsr_codec *codec, union message *message);

static coder *const coders[] = {code_open,    code_fault,     code_application, code_roster,
                                code_service, code_placement, code_report,      code_overview,
                                code_ticket,  code_seal};

/* The body as it is written after being read; empty if it is refused. */
static struct input rewrite(coder *code, struct input body) {
    union message message;
    memset(&message, 0, sizeof message);
    size_t capacity = body.length + sizeof(struct bpsr_counters);
    struct bpsr_codec reader = bpsr_reader(body.bytes, body.length);
    struct bpsr_codec writer = bpsr_writer(sim_allocate(capacity), capacity);
    void *allocated = code(&reader, &message);
    FUZZ_CHECK(reader.used <= body.length);
    if (!reader.bad)
        code(&writer, &message);
    FUZZ_CHECK(!writer.bad);
    sim_free(allocated);
    return (struct input){writer.bytes, writer.used};
}

/* The input flips bits of a sound state's size and header, which is all that the check may read. */
static void check_saved(struct input *input) {
    struct bpsr_compression compression;
    struct bpsr_fault fault;
    FUZZ_CHECK(bpsr_compression_parse(&compression, "onebit", "it", &fault) == 0);
    struct bpsr_saved saved = {BPSR_SAVED_INIT, .type = BPSR_FLOAT32, .count = 20000,
                               .compressor = bpsr_compressor_for(&compression, 20000),
                               .records = 1};
    uint64_t size = bpsr_saved_lay_out(&saved).end ^ take_number(input);
    for (size_t i = 0; i < sizeof saved; i++)
        ((uint8_t *)&saved)[i] ^= take_byte(input);
    if (bpsr_saved_check(&saved, size, &fault) != 0) {
        check_text(fault.text);
        return;
    }
    struct bpsr_saved_layout layout = bpsr_saved_lay_out(&saved);
    FUZZ_CHECK(sizeof saved <= layout.residual && layout.residual <= layout.velocity &&
               layout.velocity <= layout.records && layout.records <= size &&
               (size - layout.records) / layout.record_bytes == saved.records);
    /* A server that refused its last record would fail the job. */
    struct bpsr_open open = {.description = {.type = saved.type, .count = saved.count},
                             .bytes = layout.record_bytes,
                             .anchor.record = saved.first_record + saved.records - 1};
    bpsr_anchor_fit(&open.anchor, &saved.compressor, saved.type, saved.count);
    FUZZ_CHECK(saved.records == 0 || bpsr_residuals_are_valid(&open));
}

static void run(void *argument) {
    struct input *input = argument;
    size_t kind = take_byte(input) % (BPSR_COUNT(coders) + 1);
    if (kind == BPSR_COUNT(coders)) {
        check_saved(input);
        return;
    }
    coder *code = coders[kind];
    struct input once = rewrite(code, *input);
    if (once.length == 0)
        return;
    struct input twice = rewrite(code, once);
    FUZZ_CHECK(twice.length == once.length && memcmp(once.bytes, twice.bytes, once.length) == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    return fuzz_alone(run, bytes, length);
}
