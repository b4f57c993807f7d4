/* How a member gets a link to its scheduler: at first, and again when that is lost. */
#include "net/member.h"

#define FIRST_RETRY_NS (2 * BPSR_MILLISECOND)
#define LONGEST_RETRY_NS (250 * BPSR_MILLISECOND)
#define COMPLAINT_PERIOD_NS (10 * BPSR_SECOND)
#define RETRY_WHILE_AWAY_NS (100 * BPSR_MILLISECOND)
#define COMPLAINT_PERIOD_WHILE_AWAY_NS (600 * BPSR_SECOND)

/* Such as "the scheduler at node1:9000". */
static void name_scheduler(const struct bpsr_member *member, char *out, size_t capacity) {
    if (bpsr_endpoint_is_abstract(&member->scheduler))
        snprintf(out, capacity, "rank 0, on this machine");
    else
        snprintf(out, capacity, "%s at %s",
                 member->scheduler_is_embedded ? "rank 0's scheduler" : "the scheduler",
                 bpsr_endpoint_text(&member->scheduler).text);
}

static void append_remedy(const struct bpsr_member *member, struct bpsr_fault *fault) {
    const struct bpsr_settings *settings = member->settings;
    if (member->scheduler_is_embedded) {
        bpsr_text_append(fault->text, sizeof fault->text, "check that rank 0 has started");
        return;
    }
    bpsr_text_append(fault->text, sizeof fault->text,
                     "start bpsr-sched there, or correct DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT");
    if (settings->force_distributed && settings->machine_count <= 1 &&
        settings->server_count != 0 && member->application.role == BPSR_ROLE_WORKER)
        bpsr_text_append(fault->text, sizeof fault->text, "; " BPSR_FORCED_NEEDS);
}

static void describe_unreached(const struct bpsr_member *member, struct bpsr_fault *fault) {
    char scheduler[BPSR_TEXT_BYTES + 64];
    name_scheduler(member, scheduler, sizeof scheduler);
    bpsr_fail(fault, BPSR_ERR_TIMEOUT, "can't reach %s (%s); ", scheduler, member->unreached);
    append_remedy(member, fault);
}

static void dial_scheduler(struct bpsr_timer *timer);

static void go_away(struct bpsr_member *member, const struct bpsr_fault *fault) {
    member->is_away = true;
    member->absence = *fault;
    member->complained_ns = member->core->now_ns;
    atomic_store(&member->newcomers, 0);
    bpsr_log(member->log, BPSR_LOG_WARNING, "%s; going on, and dialling until it is back",
             fault->text);
    bpsr_timer_start(member->core, &member->retry, FIRST_RETRY_NS, dial_scheduler);
    if (member->reported)
        bpsr_member_judge_alone(member);
    if (member->handler->moved != NULL)
        member->handler->moved(member);
}

static void lose_scheduler(struct bpsr_member *member, struct bpsr_fault fault) {
    char scheduler[BPSR_TEXT_BYTES + 64];
    name_scheduler(member, scheduler, sizeof scheduler);
    /* One that runs inside rank 0 is lost with that rank. */
    fault.culprit = (struct bpsr_node_id){
        member->scheduler_is_embedded ? BPSR_NODE_RANK : BPSR_NODE_SCHEDULER, 0};
    bpsr_fault_reword(&fault, "lost %s: %s", scheduler, fault.text);
    if (member->state == BPSR_MEMBER_STARTED && !member->holds_place &&
        fault.status == BPSR_ERR_PEER && member->handler->goes_on(member)) {
        go_away(member, &fault);
        return;
    }
    bpsr_text_append(fault.text, sizeof fault.text, "; see its log, and restart the job");
    bpsr_core_mention_stall(member->core, &fault);
    bpsr_member_fail(member, &fault);
}

/* A scheduler that answers, and won't have this node, may yet be replaced by one that will. */
static void try_again_while_away(struct bpsr_member *member, const char *reason, bool was_refused) {
    if (member->core->now_ns - member->complained_ns >=
        (was_refused ? COMPLAINT_PERIOD_NS : COMPLAINT_PERIOD_WHILE_AWAY_NS)) {
        bpsr_log(member->log, BPSR_LOG_WARNING, "still going on without the scheduler at %s: %s",
                 bpsr_endpoint_text(&member->scheduler).text, reason);
        member->complained_ns = member->core->now_ns;
    }
    bpsr_timer_start(member->core, &member->retry, was_refused ? BPSR_SECOND : RETRY_WHILE_AWAY_NS,
                     dial_scheduler);
}

static void try_again(struct bpsr_member *member, const char *reason) {
    if (member->is_returning) {
        struct bpsr_fault fault;
        bpsr_fail_because(&fault, BPSR_CAUSE_UNREACHABLE, "%s", reason);
        lose_scheduler(member, fault);
        return;
    }
    bpsr_text_copy(member->unreached, sizeof member->unreached, reason);
    /* The first complaint comes early, since a wrong address is the commonest mistake. */
    if (member->core->now_ns - member->complained_ns >= COMPLAINT_PERIOD_NS) {
        struct bpsr_fault fault;
        describe_unreached(member, &fault);
        bpsr_log(member->log, BPSR_LOG_WARNING, "still trying, but %s", fault.text);
        member->complained_ns = member->core->now_ns;
    }
    bpsr_timer_start(member->core, &member->retry, member->retry_ns, dial_scheduler);
    member->retry_ns = bpsr_min(member->retry_ns * 3 / 2, LONGEST_RETRY_NS);
}

static void on_closed(struct bpsr_link *link) {
    struct bpsr_member *member = BPSR_CONTAINER(link, struct bpsr_member, link);
    if (member->closing) {
        bpsr_member_settle_soon(member);
    } else if (member->reported && member->blames_itself) {
        bpsr_member_fail(member, &member->report);
    } else if (link->fault.status == BPSR_ERR_RESOURCE) {
        bpsr_member_fail(member, &bpsr_no_memory);
    } else if (member->is_away) {
        try_again_while_away(member, "it hung up; see its log", link->fault.error == 0);
    } else if (member->state == BPSR_MEMBER_JOINING && !member->reported) {
        member->state = BPSR_MEMBER_DIALING;
        /* The scheduler of a job that is ending hangs up on those who want the next one. */
        try_again(member, "it hung up");
    } else {
        lose_scheduler(member, link->fault);
    }
}

static void fail_to_dial(struct bpsr_member *member) {
    const struct bpsr_dial *dial = &member->dial;
    struct bpsr_fault fault = dial->fault;
    char own[64] = "this machine";
    if (dial->fault.status == BPSR_ERR_CONFIG)
        bpsr_address_host(&dial->route, own, sizeof own);
    bpsr_fault_reword(&fault, "can't join the job at %s from %s: %s",
                      bpsr_endpoint_text(&member->scheduler).text, own, dial->fault.text);
    bpsr_credentials_advise(&member->credentials, dial->refusal, true, fault.text,
                            sizeof fault.text);
    bpsr_member_fail(member, &fault);
}

static void fetched(struct bpsr_fetch *fetch) {
    struct bpsr_member *member = BPSR_CONTAINER(fetch, struct bpsr_member, fetch);
    if (member->closing) {
        bpsr_member_settle_soon(member);
    } else if (fetch->result.fault.status != 0) {
        bpsr_member_fail(member, &fetch->result.fault);
    } else if (memcmp(fetch->result.credentials.key, member->credentials.key, BPSR_KEY_BYTES) ==
               0) {
        fail_to_dial(member);
    } else {
        member->credentials = fetch->result.credentials;
        bpsr_text_copy(member->unreached, sizeof member->unreached, "it doesn't answer");
        dial_scheduler(&member->retry);
    }
}

/* Only now is it known to be needed: a scheduler that is dialled on loopback may listen beyond. */
static void fetch_token(struct bpsr_member *member) {
    struct bpsr_fetch *fetch = &member->fetch;
    bpsr_text_copy(member->unreached, sizeof member->unreached,
                   "the token file is still being read");
    if (bpsr_fetch_start(fetch, member->core, &member->credentials, member->log, fetched) != 0)
        bpsr_member_fail(member, &fetch->result.fault);
}

void bpsr_member_apply(struct bpsr_member *member, const void *standings, size_t bytes,
                       uint32_t count) {
    size_t capacity = sizeof member->application + sizeof member->ticket + bytes;
    struct bpsr_codec codec = bpsr_writer(malloc(capacity), capacity);
    bool has_ticket = member->ticket.generation > 0 || member->ticket.min_size > 0;
    if (codec.bytes == NULL) {
        bpsr_link_break(&member->link, &bpsr_no_memory);
        return;
    }
    bpsr_code_application(&codec, &member->application);
    if (has_ticket)
        bpsr_code_ticket(&codec, &member->ticket);
    bpsr_code_view(&codec, &standings, bytes);
    bpsr_link_send(&member->link,
                   &(struct bpsr_frame){.kind = BPSR_FRAME_APPLY,
                                        .length = codec.used,
                                        .index = member->is_patient,
                                        .value = has_ticket,
                                        .lane = count},
                   codec.bytes);
    free(codec.bytes);
}

static void on_reach_idle(struct bpsr_reach *reach) {
    if (reach->member->closing)
        bpsr_member_settle_soon(reach->member);
}

static void dialed(struct bpsr_dial *dial) {
    static const struct bpsr_link_handler handler = {.frame = bpsr_member_on_frame,
                                                     .closed = on_closed};
    struct bpsr_member *member = BPSR_CONTAINER(dial, struct bpsr_member, dial);
    if (member->closing) {
        bpsr_member_settle_soon(member);
        return;
    }
    if (member->is_away && dial->fault.status != 0) {
        try_again_while_away(member, dial->fault.text, dial->fault.cause == BPSR_CAUSE_REFUSED);
        return;
    }
    /* The scheduler's file may have been copied here while this node waited for it. */
    bool may_be_stale = dial->refusal == BPSR_REFUSAL_TOKEN_DIFFERS &&
                        !member->credentials.is_given && member->credentials.has_token;
    if (may_be_stale || (dial->refusal == BPSR_REFUSAL_WE_LACK_TOKEN &&
                         bpsr_credentials_may_load(&member->credentials))) {
        fetch_token(member);
        return;
    }
    if (dial->fault.status == BPSR_ERR_CONFIG || dial->fault.status == BPSR_ERR_RESOURCE) {
        fail_to_dial(member);
        return;
    }
    if (dial->fault.status != 0) {
        try_again(member, dial->fault.text);
        return;
    }
    member->route = dial->route;
    bpsr_socket_peer_address(dial->connection.fd, &member->scheduler_address);
    bpsr_link_open(&member->link, member->core, &dial->connection,
                   member->settings->peer_timeout_ns, &handler);
    if (member->is_away) {
        member->handler->stand(member);
        return;
    }
    member->state = BPSR_MEMBER_JOINING;
    bpsr_reach_init(&member->reach, member, on_reach_idle);
    bpsr_member_apply(member, NULL, 0, 0);
}

static void dial_scheduler(struct bpsr_timer *timer) {
    struct bpsr_member *member = BPSR_CONTAINER(timer, struct bpsr_member, retry);
    bpsr_dial_start(&member->dial, member->core, &member->scheduler, &member->credentials,
                    (struct bpsr_link_claim){.name = bpsr_link_new_name()}, dialed);
}

static void join_late(struct bpsr_timer *timer) {
    struct bpsr_member *member = BPSR_CONTAINER(timer, struct bpsr_member, join_deadline);
    struct bpsr_fault fault = {0};
    if (!bpsr_member_is_linked(member))
        describe_unreached(member, &fault);
    bpsr_fail(&fault, BPSR_ERR_TIMEOUT, "the job didn't assemble within %g s (%s)%s%s",
              bpsr_seconds(member->settings->join_timeout_ns),
              bpsr_settings_join_limit(member->settings), bpsr_member_is_linked(member) ? "" : ": ",
              fault.text);
    bpsr_member_report(member, BPSR_NO_NODE, &fault);
}

static void introduce(struct bpsr_member *member) {
    const struct bpsr_application *application = &member->application;
    if (application->role == BPSR_ROLE_WORKER)
        bpsr_log(member->log, BPSR_LOG_INFO, "joining %s, with rank and size from %s",
                 bpsr_job_label(&application->name).text, application->source);
    bpsr_text_copy(member->unreached, sizeof member->unreached, "it doesn't answer");
    dial_scheduler(&member->retry);
}

static void master_looked_up(struct bpsr_dial *dial) {
    struct bpsr_member *member = BPSR_CONTAINER(dial, struct bpsr_member, dial);
    if (member->closing) {
        bpsr_member_settle_soon(member);
        return;
    }
    bpsr_master_locate(&member->application.name.master, &dial->lookup);
    introduce(member);
}

void bpsr_member_start(struct bpsr_member *member) {
    bpsr_list_init(&member->news);
    member->retry_ns = FIRST_RETRY_NS;
    member->complained_ns = member->core->now_ns - COMPLAINT_PERIOD_NS + 3 * BPSR_SECOND;
    if (!member->is_patient)
        bpsr_timer_start(member->core, &member->join_deadline,
                         member->settings->join_timeout_ns - member->settings->join_spent_ns,
                         join_late);
    const struct bpsr_endpoint *master = &member->application.name.master.endpoint;
    if (master->host[0] == '\0') {
        introduce(member);
        return;
    }
    bpsr_text_copy(member->unreached, sizeof member->unreached,
                   "MASTER_ADDR is still being looked up");
    bpsr_dial_look_up(&member->dial, member->core, master, master_looked_up);
}
