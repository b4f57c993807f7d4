#include "net/member.h"

#define VERDICT_WAIT_NS (500 * BPSR_MILLISECOND)
#define LINGER_NS (500 * BPSR_MILLISECOND)

struct news {
    struct bpsr_list node;
    struct bpsr_frame frame;
    uint8_t body[];
};

static void settle(struct bpsr_task *task) {
    struct bpsr_member *member = BPSR_CONTAINER(task, struct bpsr_member, settle);
    if (!bpsr_member_is_linked(member) && !member->dial.running &&
        !bpsr_io_busy(&member->fetch.io) && bpsr_reach_is_idle(&member->reach))
        member->handler->closed(member);
}

void bpsr_member_settle_soon(struct bpsr_member *member) {
    bpsr_task_schedule(member->core, &member->settle, settle);
}

static void close_within(struct bpsr_member *member, int64_t linger_ns) {
    if (member->closing)
        return;
    member->closing = true;
    bpsr_timer_stop(member->core, &member->retry);
    bpsr_timer_stop(member->core, &member->join_deadline);
    bpsr_timer_stop(member->core, &member->verdict_deadline);
    bpsr_timer_stop(member->core, &member->stay_deadline);
    bpsr_timer_stop(member->core, &member->need_deadline);
    while (member->news.next != NULL && !bpsr_list_empty(&member->news))
        free(BPSR_CONTAINER(bpsr_list_pop(&member->news), struct news, node));
    bpsr_dial_cancel(&member->dial);
    bpsr_reach_stop(&member->reach);
    bpsr_io_cancel(member->core, &member->fetch.io);
    if (bpsr_member_is_linked(member))
        bpsr_link_finish(&member->link, linger_ns);
    bpsr_member_settle_soon(member);
}

/* A scheduler that was stopped might meet a reset before it had read that a rank has left. */
void bpsr_member_close(struct bpsr_member *member) {
    bool leaves = member->application.role == BPSR_ROLE_WORKER && !member->reported;
    if (leaves && member->is_away && bpsr_member_is_linked(member) && !member->closing) {
        BPSR_LIST_EACH_OF (struct news, node, news, &member->news)
            bpsr_link_send(&member->link, &news->frame, news->body);
    }
    close_within(member, leaves ? member->settings->peer_timeout_ns : LINGER_NS);
}

void bpsr_member_fail(struct bpsr_member *member, const struct bpsr_fault *fault) {
    close_within(member, LINGER_NS);
    if (!member->holds_place) {
        member->handler->failed(member, fault);
        return;
    }
    member->eviction = *fault;
    bpsr_gate_open(&member->evicted);
}

static void on_abort(struct bpsr_member *member, const struct bpsr_fault *fault) {
    bool ends_generation = fault->status == BPSR_ERR_REGROUP && !member->holds_place;
    if (ends_generation && member->blames_itself)
        return; /* It crossed this node's report, which gets a verdict of its own. */
    if (!ends_generation || member->seal.number == 0) {
        bpsr_member_fail(member, fault);
        return;
    }
    member->holds_place = member->reported = true;
    member->handler->failed(member, fault);
}

void bpsr_member_send(struct bpsr_member *member, const struct bpsr_frame *frame,
                      const void *body) {
    if (bpsr_member_is_linked(member) && !member->is_away)
        bpsr_link_send(&member->link, frame, body);
}

void bpsr_member_send_fault(struct bpsr_member *member, struct bpsr_frame frame,
                            const struct bpsr_fault *fault) {
    if (bpsr_member_is_linked(member) && !member->is_away)
        bpsr_link_send_fault(&member->link, frame, fault);
}

void bpsr_member_offer_service(struct bpsr_member *member, struct bpsr_frame frame,
                               struct bpsr_service service) {
    uint8_t body[sizeof service + 8];
    struct bpsr_codec codec = bpsr_writer(body, sizeof body);
    bpsr_code_service(&codec, &service);
    frame.length = (uint32_t)codec.used;
    bpsr_member_send(member, &frame, body);
}

void bpsr_member_send_service(struct bpsr_member *member, struct bpsr_service service) {
    bpsr_member_offer_service(member, (struct bpsr_frame){.kind = BPSR_FRAME_SERVING}, service);
}

void bpsr_member_tell(struct bpsr_member *member, const struct bpsr_frame *frame, const void *body,
                      const char *need) {
    if (member->closing)
        return;
    struct news *news = malloc(sizeof *news + frame->length);
    if (news == NULL) {
        bpsr_member_report_no_memory(member);
        return;
    }
    news->frame = *frame;
    if (frame->length > 0)
        memcpy(news->body, body, frame->length);
    bpsr_list_append(&member->news, &news->node);
    bpsr_member_send(member, frame, body);
    if (need != NULL && member->is_away) {
        member->has_urgent_news = true;
        bpsr_member_need_scheduler(member, need);
    }
}

static void need_unmet(struct bpsr_timer *timer) {
    struct bpsr_member *member = BPSR_CONTAINER(timer, struct bpsr_member, need_deadline);
    bpsr_fault_reword(
        &member->absence,
        "%s; %s, and no scheduler took the job within %g s; start it again sooner, or "
        "raise BPSR_PEER_TIMEOUT",
        member->absence.text, member->need, bpsr_seconds(bpsr_member_patience_ns(member)));
    bpsr_member_fail(member, &member->absence);
}

void bpsr_member_need_scheduler(struct bpsr_member *member, const char *need) {
    if (!member->is_away || member->closing || bpsr_timer_running(&member->need_deadline))
        return;
    member->need = need;
    bpsr_log(member->log, BPSR_LOG_WARNING, "waiting for a scheduler, since %s", need);
    bpsr_timer_start(member->core, &member->need_deadline, bpsr_member_patience_ns(member),
                     need_unmet);
}

/* Returns whom it blames. A shortage or a bad tensor here is no fault of the peer whose link it
 * broke. */
static uint32_t send_report(struct bpsr_member *member, struct bpsr_id job, uint32_t suspect,
                            const struct bpsr_fault *fault) {
    if (!fault->is_verdict &&
        (fault->status == BPSR_ERR_RESOURCE || fault->status == BPSR_ERR_DEVICE))
        suspect = BPSR_NO_NODE;
    struct bpsr_frame frame = {
        .kind = BPSR_FRAME_FAULT, .slot = job, .index = member->fails_alone, .value = suspect};
    member->core->pool.may_use_reserve = true;
    bpsr_member_send_fault(member, frame, fault);
    member->core->pool.may_use_reserve = false;
    return suspect;
}

void bpsr_member_report_tenant(struct bpsr_member *member, struct bpsr_id job, uint32_t suspect,
                               const struct bpsr_fault *fault) {
    send_report(member, job, suspect, fault);
}

static void no_verdict(struct bpsr_timer *timer) {
    struct bpsr_member *member = BPSR_CONTAINER(timer, struct bpsr_member, verdict_deadline);
    bpsr_member_fail(member, &member->report);
}

/* Only a scheduler can make an elastic job's next generation. */
void bpsr_member_judge_alone(struct bpsr_member *member) {
    const struct bpsr_roster *roster = member->roster;
    if (member->seal.number != 0 && !member->blames_itself) {
        bpsr_member_need_scheduler(member, "the job has to regroup");
        return;
    }
    if (roster != NULL && member->suspect < roster->size)
        bpsr_fault_blame_rank(&member->report, member->suspect,
                              roster->host_names[roster->machine_of[member->suspect]].text);
    bpsr_timer_start(member->core, &member->verdict_deadline, 0, no_verdict);
}

void bpsr_member_report(struct bpsr_member *member, uint32_t suspect,
                        const struct bpsr_fault *fault) {
    if (member->closing || member->reported)
        return;
    member->reported = true;
    member->report = *fault;
    member->suspect = send_report(member, (struct bpsr_id){0}, suspect, fault);
    member->blames_itself = member->suspect == BPSR_NO_NODE;
    if (member->is_away) {
        bpsr_member_judge_alone(member);
        return;
    }
    /* A peer may have hung up because the scheduler fell silent. Then no verdict comes, but this
     * link times out too, and names the real cause. */
    if (member->blames_itself || !bpsr_member_is_linked(member))
        bpsr_timer_start(member->core, &member->verdict_deadline,
                         bpsr_member_is_linked(member) ? VERDICT_WAIT_NS : 0, no_verdict);
}

void bpsr_member_give_up(struct bpsr_member *member, const struct bpsr_fault *fault) {
    /* In an elastic job, the loss that it has reported or heard of is not the end. */
    member->reported &= member->seal.number == 0 || member->blames_itself;
    bpsr_member_report(member, BPSR_NO_NODE, fault);
}

void bpsr_member_report_no_memory(struct bpsr_member *member) {
    bpsr_member_report(member, BPSR_NO_NODE, &bpsr_no_memory);
}

static void stayed_too_long(struct bpsr_timer *timer) {
    struct bpsr_member *member = BPSR_CONTAINER(timer, struct bpsr_member, stay_deadline);
    struct bpsr_fault fault;
    bpsr_fail(&fault, BPSR_ERR_TIMEOUT,
              "it shut down %g s ago, but hosts a role that the job needs until every rank has; "
              "shut them all down, or raise BPSR_OP_TIMEOUT",
              bpsr_seconds(member->settings->op_timeout_ns));
    bpsr_member_report(member, BPSR_NO_NODE, &fault);
}

void bpsr_member_limit_stay(struct bpsr_member *member) {
    if (!member->closing)
        bpsr_timer_start(member->core, &member->stay_deadline, member->settings->op_timeout_ns,
                         stayed_too_long);
}

/* False for a frame that is the handler's, or that is malformed or out of turn. */
static bool on_elastic_frame(struct bpsr_member *member, const struct bpsr_frame *frame,
                             struct bpsr_codec *body) {
    if (frame->kind == BPSR_FRAME_END && member->holds_place) {
        bpsr_member_close(member);
        return true;
    }
    if (frame->kind == BPSR_FRAME_ELASTIC) {
        bpsr_timer_stop(member->core, &member->join_deadline);
        atomic_store(&member->newcomers, (uint32_t)bpsr_min(frame->value, BPSR_MAX_RANKS));
        return true;
    }
    if (frame->kind != BPSR_FRAME_GENERATION || member->seal.number != 0 ||
        member->state == BPSR_MEMBER_STARTED || member->application.role != BPSR_ROLE_WORKER)
        return false;
    struct bpsr_seal seal;
    bpsr_code_seal(body, &seal);
    if (!body->bad) {
        member->seal = seal;
        member->place = frame->value;
    }
    return !body->bad;
}

/* Its server would listen beyond loopback, as the scheduler does. */
static void refuse_open_job(struct bpsr_member *member) {
    if (member->closing)
        return;
    struct bpsr_fault fault;
    bpsr_fail(&fault, BPSR_ERR_CONFIG,
              "the job at %s is open to anyone; set BPSR_OPEN on all of its nodes or on none",
              bpsr_endpoint_text(&member->scheduler).text);
    bpsr_member_fail(member, &fault);
}

static void come_back(struct bpsr_member *member, struct bpsr_id scheduler) {
    member->scheduler_id = scheduler;
    member->is_away = member->has_urgent_news = false;
    bpsr_timer_stop(member->core, &member->need_deadline);
    bpsr_log(member->log, BPSR_LOG_NOTICE, "has a scheduler again");
    BPSR_LIST_EACH_OF (struct news, node, news, &member->news)
        bpsr_member_send(member, &news->frame, news->body);
    if (member->reported)
        send_report(member, (struct bpsr_id){0}, member->suspect, &member->report);
    if (member->handler->moved != NULL)
        member->handler->moved(member);
}

void bpsr_member_on_frame(struct bpsr_link *link, const struct bpsr_frame *frame,
                          const void *body) {
    struct bpsr_member *member = BPSR_CONTAINER(link, struct bpsr_member, link);
    struct bpsr_codec codec = bpsr_reader(body, frame->length);
    bool is_first = member->state == BPSR_MEMBER_JOINING;
    /* A server belongs to the pool again at once, and a rank only with its whole job. */
    bool is_worker = member->application.role == BPSR_ROLE_WORKER;
    if (member->is_away && frame->kind == (is_worker ? BPSR_FRAME_RESUMED : BPSR_FRAME_WAITING)) {
        come_back(member, frame->slot);
        return;
    }
    if (is_first && frame->kind == BPSR_FRAME_WAITING) {
        member->scheduler_id = frame->slot;
        member->scheduler_is_public = frame->value != 0;
        if (member->scheduler_is_public && bpsr_credentials_may_load(&member->credentials)) {
            refuse_open_job(member);
            return;
        }
        if (member->handler->connected != NULL)
            member->handler->connected(member);
    }
    if (is_first)
        member->state = BPSR_MEMBER_WAITING;
    if (frame->kind == BPSR_FRAME_ABORT || frame->kind == BPSR_FRAME_WAITING) {
        struct bpsr_fault fault;
        bpsr_code_fault(&codec, &fault);
        if (codec.bad) {
            bpsr_link_reject(link, frame);
        } else if (frame->kind == BPSR_FRAME_ABORT) {
            member->blames_itself |= is_first && fault.cause == BPSR_CAUSE_REFUSED;
            on_abort(member, &fault);
        } else if (fault.text[0] != '\0') {
            bpsr_log(member->log, BPSR_LOG_WARNING, "%s", fault.text);
        }
        return;
    }
    if (frame->kind == BPSR_FRAME_PROBE) {
        bpsr_member_send(member,
                         &(struct bpsr_frame){.kind = BPSR_FRAME_ALIVE, .slot = frame->slot}, NULL);
        return;
    }
    if (on_elastic_frame(member, frame, &codec) || bpsr_reach_frame(&member->reach, frame, &codec))
        return;
    /* A node that has failed takes no further step, whatever the scheduler sent before it knew.
     * But a link that was lost as the job ended is no loss. */
    if (member->reported && (frame->kind != BPSR_FRAME_END || member->blames_itself))
        return;
    if (frame->kind == BPSR_FRAME_START) {
        member->state = BPSR_MEMBER_STARTED;
        bpsr_timer_stop(member->core, &member->join_deadline);
    }
    if (member->handler->frame(member, frame, &codec))
        return;
    if (codec.lacks_memory)
        bpsr_member_report_no_memory(member);
    else
        bpsr_link_reject(link, frame);
}
