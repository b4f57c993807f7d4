/* How others reach a member's node, and its part in the scheduler's checks of a new worker: it
 * dials whom it is told to, and listens if it is that worker. On the member's core. */
#ifndef BPSR_NET_REACH_H
#define BPSR_NET_REACH_H

#include "net/control.h"
#include "net/listener.h"

struct bpsr_member;

/* Binds listener where the settings say, once the member is connected, and gives the endpoint that
 * peers should dial. With may_take_any_port it binds a free port if its own is taken. */
int bpsr_reach_listen(const struct bpsr_member *member, struct bpsr_listener *listener,
                      bool may_take_any_port, struct bpsr_endpoint *endpoint,
                      struct bpsr_fault *fault);

struct bpsr_reach {
    struct bpsr_member *member;
    void (*idle)(struct bpsr_reach *reach); /* A dial or the listener has ended. */
    struct bpsr_credentials credentials;
    struct bpsr_list dials;
    struct bpsr_listener listener;
    struct bpsr_endpoint endpoint;
    bool listens;
};

void bpsr_reach_init(struct bpsr_reach *reach, struct bpsr_member *member,
                     void (*idle)(struct bpsr_reach *reach));

/* DIAL, LISTEN or CHECKED. False if it is another, or malformed. */
bool bpsr_reach_frame(struct bpsr_reach *reach, const struct bpsr_frame *frame,
                      struct bpsr_codec *body);

/* Ends its dials and its listening. It is idle soon after. */
void bpsr_reach_stop(struct bpsr_reach *reach);

static inline bool bpsr_reach_is_idle(const struct bpsr_reach *reach) {
    return reach->member == NULL || (bpsr_list_empty(&reach->dials) && !reach->listens);
}

#endif
