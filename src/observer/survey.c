#include "observer/survey.h"

#include <stdlib.h>

#include "net/dial.h"

#define PATIENCE_NS BPSR_SECOND

/* One survey's business on the core. */
struct asking {
    struct bpsr_survey *survey;
    struct bpsr_core *core;
    struct bpsr_locator job;
    struct bpsr_question question;
    struct bpsr_fault *fault;
    bool has_overview;
    int64_t begun_ns;
    struct bpsr_mail start;
    struct bpsr_dial dial;
    struct bpsr_link link;
    struct bpsr_timer patience;
    struct bpsr_task finish;
    struct bpsr_gate done;
};

/* ---- Asking ---- */

static void finish(struct bpsr_task *task) {
    bpsr_gate_open(&BPSR_CONTAINER(task, struct asking, finish)->done);
}

/* From a task, since the dial and the link are still in use while they call. */
static void end(struct asking *asking, int status, const char *reason) {
    if (asking->core->now_ns - asking->begun_ns >= asking->job.credentials.timeout_ns)
        status = BPSR_ERR_TIMEOUT;
    if (!asking->has_overview) {
        bpsr_fail(asking->fault, status != 0 ? status : BPSR_ERR_PEER,
                  "can't ask the scheduler at %s: %s",
                  bpsr_endpoint_text(&asking->job.scheduler).text, reason);
        bpsr_credentials_advise(&asking->job.credentials, asking->dial.refusal, true,
                                asking->fault->text, sizeof asking->fault->text);
    }
    bpsr_timer_stop(asking->core, &asking->patience);
    bpsr_task_schedule(asking->core, &asking->finish, finish);
}

static void patience_ran_out(struct bpsr_timer *timer) {
    struct bpsr_fault fault;
    bpsr_fail_because(&fault, BPSR_CAUSE_SILENT, "it doesn't answer");
    bpsr_link_break(&BPSR_CONTAINER(timer, struct asking, patience)->link, &fault);
}

static bool take_overview(struct asking *asking, struct bpsr_codec *body) {
    struct bpsr_survey *survey = asking->survey;
    if (survey->overview.nodes != NULL)
        return false;
    bpsr_code_overview(body, &survey->overview);
    survey->reports = calloc(survey->overview.node_count + 1, sizeof *survey->reports);
    asking->has_overview = !body->bad && survey->reports != NULL;
    bpsr_timer_start(asking->core, &asking->patience, PATIENCE_NS, patience_ran_out);
    return asking->has_overview;
}

/* One that isn't listed is of a server that came after the overview. */
static bool take_report(struct asking *asking, uint32_t number, struct bpsr_codec *body) {
    const struct bpsr_overview *overview = &asking->survey->overview;
    if (!asking->has_overview)
        return false;
    int64_t node = bpsr_min(number, (int64_t)overview->node_count - 1);
    while (node >= 0 && overview->nodes[node].number > number)
        node--;
    if (node >= 0 && overview->nodes[node].number == number)
        bpsr_code_report(body, &asking->survey->reports[node]);
    return !body->bad;
}

static bool has_all_reports(const struct bpsr_survey *survey) {
    for (uint32_t node = survey->overview.node_count;
         survey->overview.job.is_running && node-- > 0;) {
        const struct bpsr_listed_node *listed = &survey->overview.nodes[node];
        if (!bpsr_survey_heard(survey, node) && (!listed->has_left || listed->serves))
            return false;
    }
    return true;
}

static void take_refusal(struct bpsr_link *link, struct bpsr_codec *body) {
    struct bpsr_fault fault;
    bpsr_code_fault(body, &fault);
    bpsr_link_break(link, &fault);
}

static void on_frame(struct bpsr_link *link, const struct bpsr_frame *frame, const void *body) {
    struct asking *asking = BPSR_CONTAINER(link, struct asking, link);
    struct bpsr_codec codec = bpsr_reader(body, frame->length);
    if (frame->kind == BPSR_FRAME_ABORT)
        take_refusal(link, &codec);
    else if (frame->kind == BPSR_FRAME_OVERVIEW
                 ? !take_overview(asking, &codec)
                 : frame->kind != BPSR_FRAME_REPORT || !take_report(asking, frame->value, &codec))
        bpsr_link_reject(link, frame);
    else if (has_all_reports(asking->survey))
        bpsr_link_close(link);
}

static void on_closed(struct bpsr_link *link) {
    end(BPSR_CONTAINER(link, struct asking, link), link->fault.status, link->fault.text);
}

static void dialed(struct bpsr_dial *dial) {
    static const struct bpsr_link_handler handler = {.frame = on_frame, .closed = on_closed};
    struct asking *asking = BPSR_CONTAINER(dial, struct asking, dial);
    if (dial->fault.status != 0) {
        end(asking, dial->fault.status, dial->fault.text);
        return;
    }
    int64_t timeout_ns = asking->job.credentials.timeout_ns;
    bpsr_link_open(&asking->link, asking->core, &dial->connection, timeout_ns, &handler);
    uint8_t body[sizeof asking->question];
    struct bpsr_codec codec = bpsr_writer(body, sizeof body);
    bpsr_code_question(&codec, &asking->question);
    bpsr_link_send(&asking->link,
                   &(struct bpsr_frame){.kind = BPSR_FRAME_SURVEY, .length = codec.used}, body);
    bpsr_timer_start(asking->core, &asking->patience, timeout_ns, patience_ran_out);
}

static void start(struct bpsr_mail *mail) {
    struct asking *asking = BPSR_CONTAINER(mail, struct asking, start);
    asking->begun_ns = asking->core->now_ns;
    bpsr_dial_start(&asking->dial, asking->core, &asking->job.scheduler, &asking->job.credentials,
                    (struct bpsr_link_claim){0}, dialed);
}

/* ---- Making sense of the reports ---- */

/* A caller's word is added only where no home has given its own, and there is room. */
static void add_call(struct bpsr_survey *survey, const struct bpsr_reported_call *call) {
    struct bpsr_awaited *entry = survey->awaited, *end = entry + survey->awaited_count;
    while (entry < end && !bpsr_id_equal(entry->wait.operation, call->operation))
        entry++;
    if (entry == survey->awaited + BPSR_MOST_AWAITED)
        return;
    if (entry == end)
        survey->awaited[survey->awaited_count++].wait = (struct bpsr_reported_wait){
            .operation = call->operation, .description = call->description};
    entry->wait.waited_ns = bpsr_max(entry->wait.waited_ns, call->waited_ns);
    entry->label = call->label;
}

static bool has_wait(const struct bpsr_reported_wait *waits, uint32_t count, struct bpsr_id id) {
    while (count > 0 && !bpsr_id_equal(waits[count - 1].operation, id))
        count--;
    return count > 0;
}

static int oldest_first(const void *a, const void *b) {
    int64_t first = ((const struct bpsr_awaited *)a)->wait.waited_ns;
    int64_t second = ((const struct bpsr_awaited *)b)->wait.waited_ns;
    return (first < second) - (first > second);
}

static void gather_awaited(struct bpsr_survey *survey) {
    const struct bpsr_report *end = survey->reports + survey->overview.node_count;
    struct bpsr_reported_wait waits[BPSR_MOST_AWAITED];
    for (const struct bpsr_report *report = survey->reports; report < end; report++) {
        for (uint32_t i = 0; i < report->wait_count; i++) {
            /* A join has a home on every lane. */
            if (!has_wait(waits, survey->awaited_count, report->waits[i].operation))
                bpsr_waits_add(waits, &survey->awaited_count, BPSR_MOST_AWAITED, &report->waits[i]);
        }
    }
    for (uint32_t i = 0; i < survey->awaited_count; i++)
        survey->awaited[i] = (struct bpsr_awaited){waits[i], "an operation"};
    for (const struct bpsr_report *report = survey->reports; report < end; report++) {
        for (uint32_t i = 0; i < report->call_count; i++)
            add_call(survey, &report->calls[i]);
    }
    qsort(survey->awaited, survey->awaited_count, sizeof survey->awaited[0], oldest_first);
}

/* The overview was sent before the scheduler had these. */
static void add_delays(struct bpsr_survey *survey) {
    const struct bpsr_report *end = survey->reports + survey->overview.node_count;
    for (const struct bpsr_report *report = survey->reports; report < end; report++) {
        for (uint32_t i = 0; i < report->delay_count; i++) {
            if (report->delays[i].rank < survey->rank_count)
                survey->overview.nodes[report->delays[i].rank].awaited_ns +=
                    report->delays[i].awaited_ns;
        }
    }
}

int bpsr_survey_take(struct bpsr_survey *survey, struct bpsr_core *core,
                     const struct bpsr_locator *job, struct bpsr_question question,
                     struct bpsr_fault *fault) {
    *survey = (struct bpsr_survey){0};
    struct asking asking = {
        .survey = survey, .core = core, .job = *job, .question = question, .fault = fault};
    asking.job.credentials.timeout_ns = 4 * PATIENCE_NS;
    if (job->scheduler.host[0] == '\0')
        bpsr_text_copy(asking.job.scheduler.host, sizeof asking.job.scheduler.host, "localhost");
    bpsr_mail_post(core, &asking.start, start);
    bpsr_gate_wait(&asking.done, BPSR_NEVER);
    survey->lacked_token = asking.dial.refusal == BPSR_REFUSAL_WE_LACK_TOKEN;
    if (!asking.has_overview)
        return fault->status;
    for (uint32_t node = 0; node < survey->overview.node_count; node++)
        survey->rank_count += survey->overview.nodes[node].role == BPSR_ROLE_WORKER;
    gather_awaited(survey);
    add_delays(survey);
    return 0;
}

void bpsr_survey_destroy(struct bpsr_survey *survey) {
    free(survey->overview.nodes);
    free(survey->reports);
    *survey = (struct bpsr_survey){0};
}
