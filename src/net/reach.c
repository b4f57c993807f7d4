#include "net/reach.h"

#include "net/member.h"

/* ---- Listening ---- */

/* Peers are sent to the address by which this node reaches the scheduler, unless told otherwise. */
static int choose_host(const struct bpsr_member *member, struct bpsr_endpoint *endpoint,
                       struct bpsr_fault *fault) {
    const struct bpsr_settings *settings = member->settings;
    struct bpsr_address address = member->route;
    char others[384];
    if (bpsr_endpoint_is_abstract(&member->scheduler)) {
        snprintf(endpoint->host, sizeof endpoint->host, "%.100s-sum", member->scheduler.host);
        return 0;
    }
    if (member->scheduler_is_public) {
        if (settings->node_host[0] != '\0') {
            bpsr_text_copy(endpoint->host, sizeof endpoint->host, settings->node_host);
            return 0;
        }
        if (settings->interface[0] != '\0' &&
            !bpsr_address_of_interface(&address, settings->interface, &member->route, others,
                                       sizeof others))
            return bpsr_fail(fault, BPSR_ERR_CONFIG,
                             "DMLC_INTERFACE is \"%s\", but the interfaces with an address are: %s",
                             settings->interface, others);
        /* This is the scheduler's machine, and others reach it however they reach that. */
        if (bpsr_address_is_loopback(&address))
            return 0;
    }
    bpsr_address_host(&address, endpoint->host, sizeof endpoint->host);
    return 0;
}

int bpsr_reach_listen(const struct bpsr_member *member, struct bpsr_listener *listener,
                      bool may_take_any_port, struct bpsr_endpoint *endpoint,
                      struct bpsr_fault *fault) {
    const struct bpsr_settings *settings = member->settings;
    *endpoint = (struct bpsr_endpoint){.port = (uint16_t)bpsr_max(settings->node_port, 0)};
    /* Behind a forwarded port, peers dial another than the one that is bound. */
    bool forwarded = member->scheduler_is_public && settings->published_port != BPSR_UNSET;
    if (forwarded && settings->node_port == BPSR_UNSET)
        endpoint->port = (uint16_t)settings->published_port;
    const char *remedy = "choose another (--port, DMLC_PORT), or give none";
    int status = choose_host(member, endpoint, fault);
    if (status == 0)
        status = bpsr_listener_bind(listener, endpoint, remedy, fault);
    if (status == BPSR_ERR_RESOURCE && may_take_any_port && endpoint->port != 0) {
        forwarded = false;
        endpoint->port = 0;
        status = bpsr_listener_bind(listener, endpoint, remedy, fault);
    }
    /* Without a token, each further network would be one more from which anyone may join. */
    if (status == 0 && listener->is_public && settings->node_host[0] == '\0' && !settings->rdma &&
        (member->credentials.has_token || settings->interface[0] != '\0'))
        bpsr_listener_bind_cards(listener, settings->interface);
    endpoint->port = forwarded ? (uint16_t)settings->published_port : listener->port;
    return status;
}

static void listener_closed(struct bpsr_listener *listener) {
    struct bpsr_reach *reach = BPSR_CONTAINER(listener, struct bpsr_reach, listener);
    reach->listens = false;
    reach->idle(reach);
}

static void listen_for_check(struct bpsr_reach *reach, uint32_t check) {
    struct bpsr_member *member = reach->member;
    struct bpsr_fault fault;
    if (!reach->listener.bound) {
        if (bpsr_reach_listen(member, &reach->listener, false, &reach->endpoint, &fault) != 0) {
            bpsr_member_report(member, BPSR_NO_NODE, &fault);
            return;
        }
        reach->listens = true;
        bpsr_listener_accept(&reach->listener, &reach->credentials);
    }
    struct bpsr_service service = {.endpoint = reach->endpoint,
                                   .lane_count = member->core->reactor->core_count};
    bpsr_member_offer_service(
        member, (struct bpsr_frame){.kind = BPSR_FRAME_LISTENING, .index = check}, service);
}

/* ---- Dialing ---- */

struct attempt {
    struct bpsr_list node;
    struct bpsr_reach *reach;
    struct bpsr_frame answer;
    struct bpsr_endpoint endpoint;
    struct bpsr_dial dial;
};

static void dialed(struct bpsr_dial *dial) {
    struct attempt *attempt = BPSR_CONTAINER(dial, struct attempt, dial);
    struct bpsr_reach *reach = attempt->reach;
    if (dial->fault.status == 0)
        bpsr_socket_close(dial->connection.fd);
    /* The other end hangs up at once, which may be too soon to check its user. */
    if (dial->fault.status == 0 || dial->refusal != BPSR_REFUSAL_NONE) {
        bpsr_member_send(reach->member, &attempt->answer, NULL);
    } else {
        bpsr_fault_reword(&dial->fault, "%s: %s", bpsr_endpoint_text(&attempt->endpoint).text,
                          dial->fault.text);
        bpsr_member_send_fault(reach->member, attempt->answer, &dial->fault);
    }
    bpsr_list_remove(&attempt->node);
    free(attempt);
    reach->idle(reach);
}

static bool dial(struct bpsr_reach *reach, struct bpsr_frame frame, struct bpsr_codec *body) {
    struct bpsr_member *member = reach->member;
    struct bpsr_service service;
    bpsr_code_service(body, &service);
    if (body->bad)
        return false;
    frame.kind = BPSR_FRAME_DIALED;
    frame.length = 0;
    struct attempt *attempt = malloc(sizeof *attempt);
    if (attempt == NULL) {
        bpsr_member_send_fault(member, frame, &bpsr_no_memory);
        return true;
    }
    *attempt = (struct attempt){.reach = reach, .answer = frame, .endpoint = service.endpoint};
    if (service.endpoint.host[0] == '\0')
        bpsr_address_host(&member->scheduler_address, attempt->endpoint.host,
                          sizeof attempt->endpoint.host);
    bpsr_list_append(&reach->dials, &attempt->node);
    bpsr_dial_start(&attempt->dial, member->core, &attempt->endpoint, &reach->credentials,
                    (struct bpsr_link_claim){0}, dialed);
    return true;
}

/* ---- Its life ---- */

void bpsr_reach_init(struct bpsr_reach *reach, struct bpsr_member *member,
                     void (*idle)(struct bpsr_reach *reach)) {
    *reach = (struct bpsr_reach){
        .member = member,
        .idle = idle,
        .credentials = member->credentials,
        .listener = {.core = member->core, .log = member->log, .closed = listener_closed}};
    reach->credentials.job = BPSR_CHECK_JOB;
    bpsr_list_init(&reach->dials);
}

void bpsr_reach_stop(struct bpsr_reach *reach) {
    if (bpsr_reach_is_idle(reach))
        return;
    if (reach->listens)
        bpsr_listener_close(&reach->listener);
    BPSR_LIST_EACH_OF (struct attempt, node, attempt, &reach->dials)
        bpsr_dial_cancel(&attempt->dial);
}

bool bpsr_reach_frame(struct bpsr_reach *reach, const struct bpsr_frame *frame,
                      struct bpsr_codec *body) {
    if (frame->kind == BPSR_FRAME_LISTEN)
        listen_for_check(reach, frame->index);
    else if (frame->kind == BPSR_FRAME_CHECKED)
        bpsr_reach_stop(reach);
    else
        return frame->kind == BPSR_FRAME_DIAL && dial(reach, *frame, body);
    return true;
}
