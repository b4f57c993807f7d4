/* Those who ask how a job is doing. Each gets one overview and the nodes' next reports, so that
 * however many ask, a node owes at most one report, and the scheduler keeps none. */
#include "sched/job.h"

#include "net/team.h"

#define OBSERVATION_NS (5 * BPSR_SECOND)

enum {
    MOST_OBSERVERS = 16
};

/* The pool's own token shows every team's jobs. */
static bool is_visible(const struct bpsr_sched_job *job, const struct bpsr_peer *observer) {
    return job->state != BPSR_JOB_ENDED &&
           (bpsr_team_is_none(observer->team) || bpsr_id_equal(job->team, observer->team));
}

static struct bpsr_job_label name_for(const struct bpsr_sched_job *job,
                                      const struct bpsr_peer *observer) {
    struct bpsr_job_label name = {""};
    if (!bpsr_id_equal(job->team, observer->team))
        bpsr_text_append(name.text, sizeof name.text, "%s/", bpsr_team_name(job->team).text);
    bpsr_text_append(name.text, sizeof name.text, "%s", bpsr_job_name_text(&job->name).text);
    return name;
}

static bool is_asked_for(const struct bpsr_sched_job *job, const struct bpsr_peer *observer,
                         const struct bpsr_question *question) {
    if (question->serial != 0)
        return question->serial == job->serial;
    if (!bpsr_id_equal(question->name, (struct bpsr_id){0}))
        return bpsr_id_equal(question->name, job->name.id.hash) ||
               bpsr_id_equal(question->name, bpsr_id_of_text(name_for(job, observer).text));
    BPSR_EACH_NODE (worker, &job->workers) {
        const struct bpsr_application *application = &worker->applicant.application;
        if (application->process == question->process &&
            bpsr_id_equal(application->host, question->host))
            return true;
    }
    return false;
}

/* The one that was asked for; or, unless a name was given, the only one, or the only one that has
 * begun. */
static struct bpsr_sched_job *choose_job(const struct bpsr_peer *observer,
                                         const struct bpsr_question *question) {
    struct bpsr_sched_job *last[2] = {NULL, NULL};
    struct bpsr_sched_job *asked = NULL;
    bool is_ambiguous = false;
    uint32_t counts[2] = {0, 0};
    BPSR_EACH_JOB (job, observer->sched) {
        if (!is_visible(job, observer))
            continue;
        if (is_asked_for(job, observer, question)) {
            /* A bare name that two teams use picks neither. */
            if (bpsr_id_equal(job->team, observer->team))
                return job;
            if (asked != NULL && !bpsr_id_equal(asked->team, job->team))
                is_ambiguous = true;
            asked = asked != NULL ? asked : job;
        }
        last[job->seal.number > 0] = job;
        counts[job->seal.number > 0]++;
    }
    if (asked != NULL)
        return is_ambiguous ? NULL : asked;
    bool has_begun = counts[true] > 0;
    if (counts[has_begun] != 1 || question->serial != 0)
        return NULL;
    bool is_named = !bpsr_id_equal(question->name, (struct bpsr_id){0});
    return is_named && !bpsr_list_empty(&last[has_begun]->workers) ? NULL : last[has_begun];
}

static struct bpsr_listed_job list_job(const struct bpsr_sched_job *job,
                                       const struct bpsr_peer *observer) {
    struct bpsr_listed_job listed = {.serial = job->serial,
                                     .workers = (uint32_t)job->worker_count,
                                     .is_running = job->state == BPSR_JOB_RUNNING,
                                     .name = name_for(job, observer)};
    bpsr_sched_job_describe_awaited(job, listed.awaited, sizeof listed.awaited);
    return listed;
}

/* seat is NULL unless the job runs. */
static void list_node(struct bpsr_overview *overview, const struct bpsr_application *application,
                      const char *address, const struct bpsr_seat *seat) {
    struct bpsr_listed_node *listed = &overview->nodes[overview->node_count];
    *listed = (struct bpsr_listed_node){.role = (uint32_t)application->role,
                                        .number = overview->node_count++,
                                        .machine = BPSR_NO_MACHINE,
                                        .process = application->process};
    bpsr_text_copy(listed->host_name, sizeof listed->host_name, application->host_name);
    bpsr_text_copy(listed->address, sizeof listed->address, address);
    if (seat == NULL)
        return;
    listed->number = seat->number;
    listed->machine = seat->machine;
    listed->serves = seat->serves;
    const struct bpsr_node *node = BPSR_CONTAINER(seat, struct bpsr_node, seat);
    listed->has_left = node->state == BPSR_NODE_LEFT;
    listed->awaited_ns = node->awaited_ns;
}

static void list_and_ask_seated(struct bpsr_sched_job *job, struct bpsr_overview *overview) {
    for (uint32_t number = 0; number < job->placer.seat_count; number++) {
        struct bpsr_seat *seat = bpsr_placer_seat(&job->placer, number);
        if (seat == NULL)
            continue;
        struct bpsr_node *node = BPSR_CONTAINER(seat, struct bpsr_node, seat);
        list_node(overview, seat->application, node->address, seat);
        if (!node->owes_report)
            bpsr_node_send(node, (struct bpsr_frame){.kind = BPSR_FRAME_SURVEY}, NULL);
        node->owes_report = true;
    }
}

/* job may be NULL. */
static void fill(struct bpsr_overview *overview, const struct bpsr_peer *observer,
                 struct bpsr_sched_job *job) {
    const struct bpsr_sched *sched = observer->sched;
    BPSR_EACH_JOB (each, sched) {
        if (is_visible(each, observer) && each != job &&
            overview->other_count++ < BPSR_MOST_LISTED_JOBS)
            overview->others[overview->other_count - 1] = list_job(each, observer);
    }
    overview->has_job = job != NULL;
    if (job != NULL) {
        overview->job = list_job(job, observer);
        overview->losses = job->losses;
    }
    for (struct bpsr_loss *loss = overview->losses.latest;
         loss < overview->losses.latest + overview->losses.listed; loss++)
        loss->clock_ns = sched->core->now_ns - loss->clock_ns;
    if (overview->job.is_running) {
        list_and_ask_seated(job, overview);
        return;
    }
    if (job != NULL) {
        BPSR_EACH_NODE (worker, &job->workers) {
            if (worker->state != BPSR_NODE_HELD)
                list_node(overview, &worker->applicant.application, worker->address, NULL);
        }
    }
    BPSR_EACH_PEER (server, &sched->servers)
        list_node(overview, &server->application, server->address, NULL);
}

static void send_overview(struct bpsr_peer *observer, struct bpsr_sched_job *job) {
    size_t most_nodes = (job != NULL ? job->worker_count : 0) + observer->sched->server_count + 1;
    struct bpsr_overview overview = {.nodes = calloc(most_nodes, sizeof *overview.nodes)};
    size_t capacity = 2 * sizeof overview + most_nodes * sizeof *overview.nodes;
    struct bpsr_codec codec = bpsr_writer(malloc(capacity), capacity);
    if (overview.nodes == NULL || codec.bytes == NULL) {
        bpsr_link_close(&observer->link);
    } else {
        fill(&overview, observer, job);
        bpsr_code_overview(&codec, &overview);
        bpsr_link_send(&observer->link,
                       &(struct bpsr_frame){.kind = BPSR_FRAME_OVERVIEW, .length = codec.used},
                       codec.bytes);
    }
    free(codec.bytes);
    free(overview.nodes);
}

static void end_observation(struct bpsr_timer *timer) {
    bpsr_link_close(&BPSR_CONTAINER(timer, struct bpsr_peer, deadline)->link);
}

bool bpsr_observers_admit(struct bpsr_peer *observer, struct bpsr_codec *body) {
    static const struct bpsr_fault too_many = {.status = BPSR_ERR_RESOURCE,
                                               .cause = BPSR_CAUSE_LIMIT,
                                               .text = "too many are asking it at once"};
    struct bpsr_sched *sched = observer->sched;
    struct bpsr_question question;
    bpsr_code_question(body, &question);
    if (body->bad)
        return false;
    uint32_t team_mates = 0;
    BPSR_EACH_PEER (other, &sched->observers)
        team_mates += bpsr_id_equal(other->team, observer->team);
    if (team_mates >= MOST_OBSERVERS) {
        bpsr_peer_dismiss(observer, &too_many);
        return true;
    }
    struct bpsr_sched_job *job = choose_job(observer, &question);
    observer->state = BPSR_PEER_OBSERVER;
    if (job != NULL && job->state == BPSR_JOB_RUNNING)
        observer->observed = job->placer.roster.job;
    bpsr_list_append(&sched->observers, &observer->in_role);
    bpsr_timer_start(sched->core, &observer->deadline, OBSERVATION_NS, end_observation);
    send_overview(observer, job);
    return true;
}

bool bpsr_observers_tell(struct bpsr_node *node, const struct bpsr_frame *frame, const void *body) {
    const struct bpsr_sched_job *job = node->job;
    struct bpsr_codec codec = bpsr_reader(body, frame->length);
    struct bpsr_report report;
    bpsr_code_report(&codec, &report);
    if (codec.bad || frame->length > 4 * sizeof report)
        return false;
    for (const struct bpsr_delay *delay = report.delays; delay < report.delays + report.delay_count;
         delay++) {
        if (delay->rank < job->size)
            job->ranks[delay->rank]->awaited_ns += delay->awaited_ns;
    }
    if (!node->owes_report)
        return true; /* A server may answer for a seat that it has since lost and been given again.
                      */
    node->owes_report = false;
    struct bpsr_frame passed = {
        .kind = BPSR_FRAME_REPORT, .length = frame->length, .value = node->seat.number};
    BPSR_EACH_PEER (observer, &node->job->sched->observers) {
        if (bpsr_id_equal(observer->observed, node->job->placer.roster.job))
            bpsr_link_send(&observer->link, &passed, body);
    }
    return true;
}
