#include "net/dial.h"

#include <errno.h>

#include "reactor/owner.h"

static void note_error(struct bpsr_dial *dial, int result) {
    dial->refusal = BPSR_REFUSAL_NONE;
    if (bpsr_shortage(-result) != NULL)
        dial->fault = *bpsr_shortage(-result);
    else
        bpsr_fail_because(&dial->fault, BPSR_CAUSE_UNREACHABLE, "%s",
                          result == -ECANCELED ? "it doesn't answer; is a firewall in the way?"
                                               : bpsr_errno_text(-result));
    dial->fault.error = -result;
}

static void note_refusal(struct bpsr_dial *dial, enum bpsr_refusal refusal) {
    /* A listener that is closing has no owner either, so that is worth another try. */
    bpsr_fail_because(&dial->fault,
                      refusal == BPSR_REFUSAL_UNKNOWN_USER ? BPSR_CAUSE_UNREACHABLE
                                                           : BPSR_CAUSE_REFUSED,
                      "%s", bpsr_refusal_text(refusal));
    dial->refusal = refusal;
}

static void report(struct bpsr_task *task) {
    struct bpsr_dial *dial = BPSR_CONTAINER(task, struct bpsr_dial, report);
    if (dial->cancelled) {
        if (dial->fault.status == 0)
            bpsr_socket_close(dial->connection.fd);
        dial->refusal = BPSR_REFUSAL_NONE;
        bpsr_fail(&dial->fault, BPSR_ERR_CANCELLED, "the attempt was cancelled");
    }
    dial->running = false;
    dial->done(dial);
}

static void finish(struct bpsr_dial *dial) {
    bpsr_timer_stop(dial->core, &dial->deadline);
    bpsr_task_schedule(dial->core, &dial->report, report);
}

static void interrupt(struct bpsr_dial *dial) {
    bpsr_io_cancel(dial->core, &dial->io);
    if (bpsr_io_busy(&dial->handshake.io))
        bpsr_handshake_abort(&dial->handshake, BPSR_CAUSE_SILENT,
                             "it accepted the connection and then said nothing");
}

static void deadline_passed(struct bpsr_timer *timer) {
    interrupt(BPSR_CONTAINER(timer, struct bpsr_dial, deadline));
}

static void start_deadline(struct bpsr_dial *dial) {
    bpsr_timer_start(dial->core, &dial->deadline, bpsr_handshake_timeout_ns(dial->credentials),
                     deadline_passed);
}

static void connected(struct bpsr_io *io, int result);

static bool is_within_machine(const struct bpsr_address *address) {
    return address->storage.ss_family == AF_UNIX || bpsr_address_is_loopback(address);
}

static void try_next_address(struct bpsr_dial *dial) {
    while (dial->credentials != NULL && dial->tried < dial->lookup.count && !dial->cancelled) {
        const struct bpsr_address *address = &dial->lookup.addresses[dial->tried++];
        if (bpsr_credentials_may_load(dial->credentials) && !is_within_machine(address)) {
            note_refusal(dial, BPSR_REFUSAL_WE_LACK_TOKEN);
            break;
        }
        int fd = bpsr_socket_connect(address, dial->source.length > 0 ? &dial->source : NULL);
        if (fd >= 0) {
            dial->io = (struct bpsr_io){.kind = BPSR_IO_WRITABLE, .fd = fd, .done = connected};
            bpsr_io_submit(dial->core, &dial->io);
            start_deadline(dial);
            return;
        }
        note_error(dial, fd);
    }
    finish(dial);
}

static void shook_hands(struct bpsr_handshake *handshake) {
    struct bpsr_dial *dial = BPSR_CONTAINER(handshake, struct bpsr_dial, handshake);
    dial->fault = handshake->fault;
    dial->refusal = BPSR_REFUSAL_NONE;
    if (handshake->refusal != BPSR_REFUSAL_NONE)
        note_refusal(dial, handshake->refusal);
    if (handshake->refusal == BPSR_REFUSAL_UNKNOWN_USER &&
        bpsr_socket_is_ours(handshake->connection.fd) == -EMFILE)
        note_error(dial, -EMFILE);
    dial->connection = handshake->connection;
    dial->connection.credentials = dial->credentials;
    dial->connection.dialled = dial->lookup.addresses[dial->tried - 1];
    bpsr_socket_local_address(handshake->connection.fd, &dial->route);
    if (dial->fault.status == 0) {
        finish(dial);
        return;
    }
    bpsr_socket_close(handshake->connection.fd);
    if (dial->fault.cause == BPSR_CAUSE_REFUSED)
        finish(dial);
    else
        try_next_address(dial);
}

static void connected(struct bpsr_io *io, int result) {
    struct bpsr_dial *dial = BPSR_CONTAINER(io, struct bpsr_dial, io);
    bpsr_io_release(dial->core, io);
    if (result >= 0)
        result = dial->cancelled ? -ECANCELED : bpsr_socket_connected(io->fd);
    if (result < 0) {
        bpsr_socket_close(io->fd);
        note_error(dial, result);
        try_next_address(dial);
        return;
    }
    start_deadline(dial);
    bpsr_handshake_start(&dial->handshake, dial->core, io->fd, dial->credentials, &dial->claim,
                         shook_hands);
}

static void looked_up(struct bpsr_io *io, int result) {
    struct bpsr_dial *dial = BPSR_CONTAINER(io, struct bpsr_dial, io);
    bpsr_io_release(dial->core, io);
    bpsr_socket_close(io->fd);
    bool answered = result == sizeof dial->lookup;
    if (!answered)
        dial->lookup.count = 0;
    if (dial->lookup.count == 0)
        bpsr_fail_because(&dial->fault, BPSR_CAUSE_UNREACHABLE, "its name doesn't resolve: %s",
                          answered ? dial->lookup.error : "no answer");
    try_next_address(dial);
}

static void prepare(struct bpsr_dial *dial, struct bpsr_core *core,
                    const struct bpsr_credentials *credentials, struct bpsr_link_claim claim,
                    void (*done)(struct bpsr_dial *dial)) {
    *dial = (struct bpsr_dial){.fault = {.status = BPSR_ERR_PEER, .cause = BPSR_CAUSE_UNREACHABLE},
                               .core = core,
                               .credentials = credentials,
                               .claim = claim,
                               .done = done,
                               .running = true};
}

void bpsr_dial_between(struct bpsr_dial *dial, struct bpsr_core *core,
                       const struct bpsr_address *source, const struct bpsr_address *address,
                       const struct bpsr_credentials *credentials, struct bpsr_link_claim claim,
                       void (*done)(struct bpsr_dial *dial)) {
    prepare(dial, core, credentials, claim, done);
    if (source != NULL)
        dial->source = *source;
    dial->lookup.addresses[dial->lookup.count++] = *address;
    try_next_address(dial);
}

void bpsr_dial_start(struct bpsr_dial *dial, struct bpsr_core *core,
                     const struct bpsr_endpoint *endpoint,
                     const struct bpsr_credentials *credentials, struct bpsr_link_claim claim,
                     void (*done)(struct bpsr_dial *dial)) {
    prepare(dial, core, credentials, claim, done);
    if (bpsr_address_parse(&dial->lookup.addresses[0], endpoint->host, endpoint->port)) {
        dial->lookup.count = 1;
        try_next_address(dial);
        return;
    }
    int fd = bpsr_socket_look_up(endpoint->host, endpoint->port);
    if (fd < 0) {
        note_error(dial, fd);
        finish(dial);
        return;
    }
    dial->vector = (struct iovec){&dial->lookup, sizeof dial->lookup};
    dial->io = (struct bpsr_io){.kind = BPSR_IO_RECEIVE,
                                .fd = fd,
                                .message = {.msg_iov = &dial->vector, .msg_iovlen = 1},
                                .done = looked_up};
    bpsr_io_submit(core, &dial->io);
    /* A resolver may spend seconds on each of several name servers. */
    bpsr_timer_start(core, &dial->deadline, 60 * BPSR_SECOND, deadline_passed);
}

void bpsr_dial_look_up(struct bpsr_dial *dial, struct bpsr_core *core,
                       const struct bpsr_endpoint *endpoint, void (*done)(struct bpsr_dial *dial)) {
    bpsr_dial_start(dial, core, endpoint, NULL, (struct bpsr_link_claim){0}, done);
}

void bpsr_dial_cancel(struct bpsr_dial *dial) {
    if (!dial->running)
        return;
    dial->cancelled = true;
    interrupt(dial);
}
