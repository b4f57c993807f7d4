/* The libevent back end: it imitates completions by making the call once a descriptor is ready. */
#include "reactor/reactor.h"

#include <errno.h>
#include <event2/event.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

struct state {
    struct event_base *base;
    /* libevent's own precise timer is set anew for every wait, which is dear in a virtual machine.
     */
    struct event *alarm;
    int alarm_fd;
    int64_t alarm_ns; /* When it will ring, or BPSR_NEVER. */
};

/* Stays armed between requests, which saves two epoll_ctl calls for each. */
struct watch {
    struct bpsr_core *core;
    struct bpsr_io *io;
    struct event *event;
    bool armed;
};

static void alarm_rang(evutil_socket_t fd, short what, void *argument) {
    (void)what;
    struct state *state = argument;
    uint64_t rings;
    if (read(fd, &rings, sizeof rings) > 0)
        state->alarm_ns = BPSR_NEVER;
}

static void libevent_close(struct bpsr_core *core) {
    struct state *state = core->backend_state;
    if (state->alarm != NULL)
        event_free(state->alarm);
    if (state->base != NULL)
        event_base_free(state->base);
    if (state->alarm_fd >= 0)
        close(state->alarm_fd);
    free(state);
}

/* libevent exits the process if it runs out of descriptors while it makes a base. */
static int check_descriptors(void) {
    int fds[4], count = 0;
    while (count < 4 && (fds[count] = eventfd(0, EFD_CLOEXEC)) >= 0)
        count++;
    int error = count < 4 ? errno : 0;
    while (count > 0)
        close(fds[--count]);
    return error;
}

struct event_base *bpsr_event_base_new(void) {
    if ((errno = check_descriptors()) != 0)
        return NULL;
    struct event_config *config = event_config_new();
    if (config == NULL)
        return NULL;
    event_config_set_flag(config, EVENT_BASE_FLAG_NOLOCK | EVENT_BASE_FLAG_IGNORE_ENV);
    struct event_base *base = event_base_new_with_config(config);
    event_config_free(config);
    return base;
}

static int libevent_open(struct bpsr_core *core) {
    struct state *state = core->backend_state = calloc(1, sizeof *state);
    if (state == NULL)
        return ENOMEM;
    state->alarm_ns = BPSR_NEVER;
    state->alarm_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    if (state->alarm_fd >= 0)
        state->base = bpsr_event_base_new();
    int error = state->base == NULL && errno != 0 ? errno : ENOMEM;
    if (state->base != NULL)
        state->alarm =
            event_new(state->base, state->alarm_fd, EV_READ | EV_PERSIST, alarm_rang, state);
    if (state->alarm != NULL && event_add(state->alarm, NULL) == 0)
        return 0;
    libevent_close(core);
    return error;
}

/* False if the descriptor isn't ready after all. */
static bool attempt(struct bpsr_core *core, struct bpsr_io *io) {
    ssize_t moved = 0;
    if (io->kind == BPSR_IO_RECEIVE)
        moved = recvmsg(io->fd, &io->message, MSG_CMSG_CLOEXEC);
    else if (io->kind == BPSR_IO_SEND)
        moved = sendmsg(io->fd, &io->message, MSG_NOSIGNAL);
    if (moved < 0 && (errno == EAGAIN || errno == EINTR))
        return false;
    bpsr_io_complete(core, io, moved < 0 ? -errno : (int)moved);
    return true;
}

static short readiness_for(const struct bpsr_io *io) {
    return io->kind == BPSR_IO_RECEIVE || io->kind == BPSR_IO_READABLE ? EV_READ : EV_WRITE;
}

static void became_ready(evutil_socket_t fd, short what, void *argument) {
    (void)fd;
    (void)what;
    struct watch *watch = argument;
    bool wanted = watch->io->state == BPSR_IO_SUBMITTED;
    if (wanted)
        attempt(watch->core, watch->io);
    else
        watch->armed = event_del(watch->event) != 0;
}

static void libevent_release(struct bpsr_core *core, struct bpsr_io *io) {
    (void)core;
    struct watch *watch = io->watch;
    if (watch != NULL && watch->event != NULL)
        event_free(watch->event);
    free(watch);
    io->watch = NULL;
}

static bool arm(struct bpsr_core *core, struct bpsr_io *io) {
    struct state *state = core->backend_state;
    if (io->watch == NULL && (io->watch = calloc(1, sizeof(struct watch))) == NULL)
        return false;
    struct watch *watch = io->watch;
    if (watch->event == NULL) {
        *watch = (struct watch){.core = core, .io = io};
        watch->event = event_new(state->base, io->fd, (short)(readiness_for(io) | EV_PERSIST),
                                 became_ready, watch);
    }
    if (watch->event != NULL && !watch->armed)
        watch->armed = event_add(watch->event, NULL) == 0;
    return watch->armed;
}

static void libevent_submit(struct bpsr_core *core, struct bpsr_io *io) {
    struct watch *watch = io->watch;
    if (watch != NULL && watch->event != NULL &&
        !(event_get_events(watch->event) & readiness_for(io)))
        libevent_release(core, io);
    /* A socket usually has room, and usually has nothing to read. */
    if (io->kind == BPSR_IO_SEND && attempt(core, io))
        return;
    if (!arm(core, io))
        bpsr_io_complete(core, io, -ENOMEM);
}

static void libevent_cancel(struct bpsr_core *core, struct bpsr_io *io) {
    bpsr_io_complete(core, io, -ECANCELED);
}

static void libevent_wait(struct bpsr_core *core, int64_t timeout_ns) {
    struct state *state = core->backend_state;
    /* One that rings too early only costs a turn. */
    if (timeout_ns > 0 && timeout_ns != BPSR_NEVER && core->now_ns + timeout_ns < state->alarm_ns) {
        state->alarm_ns = core->now_ns + timeout_ns;
        const struct itimerspec delay = {
            .it_value = {timeout_ns / BPSR_SECOND, timeout_ns % BPSR_SECOND}};
        timerfd_settime(state->alarm_fd, 0, &delay, NULL);
    }
    event_base_loop(state->base, EVLOOP_ONCE | (timeout_ns == 0 ? EVLOOP_NONBLOCK : 0));
}

const struct bpsr_backend bpsr_backend_libevent = {
    "libevent",      libevent_open,    libevent_close, libevent_submit,
    libevent_cancel, libevent_release, libevent_wait,
};
