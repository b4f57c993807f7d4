/* The third back end. It takes every liberty that io.h allows: requests are carried out and
 * reported late and in any order, and one that was cancelled may succeed all the same. */
#include "internal.h"

#include <errno.h>

#include "reactor/reactor.h"

struct state {
    struct sim_thread *thread;
    struct bpsr_list stirred; /* Requests that may be able to go on. */
    int64_t requests;
    bool is_prompt; /* Like libevent, it tries a send and ends a cancelled request at once. */
};

struct request {
    struct sim_watch watch;
    struct bpsr_list in_stirred;
    struct state *state;
    struct bpsr_io *io;
    struct sim_file *file;
    bool cancelled;
    int result; /* -EAGAIN until it has been carried out. */
};

static bool sometimes(void) {
    return dice_one_in(&world.dice, 4 * world.weather.split_odds);
}

static int backend_open(struct bpsr_core *core) {
    struct state *state = core->backend_state = sim_allocate(sizeof *state);
    state->thread = thread_current();
    state->is_prompt = dice_one_in(&world.dice, 2);
    bpsr_list_init(&state->stirred);
    return 0;
}

static void backend_close(struct bpsr_core *core) {
    struct state *state = core->backend_state;
    if (state->requests > 0)
        sim_fail("leak: a core stopped with %d requests in flight", (int)state->requests);
}

static void stir(struct request *request) {
    struct bpsr_list *stirred = &request->state->stirred;
    if (bpsr_list_empty(&request->in_stirred))
        bpsr_list_append(sometimes() ? stirred->next : stirred, &request->in_stirred);
    thread_wake(request->state->thread);
}

static bool is_ready(const struct request *request) {
    enum bpsr_io_kind kind = request->io->kind;
    /* A send also ends when the peer has gone, which trying it shows. */
    return kind == BPSR_IO_SEND ||
           request->file->type->is_ready(request->file, kind == BPSR_IO_WRITABLE);
}

static void stir_if_ready(struct sim_watch *watch) {
    struct request *request = BPSR_CONTAINER(watch, struct request, watch);
    if (is_ready(request))
        stir(request);
}

static void attempt(struct request *request) {
    struct bpsr_io *io = request->io;
    if (request->result != -EAGAIN || !is_ready(request))
        return;
    if (io->kind == BPSR_IO_SEND)
        request->result = sim_send(io->fd, &io->message);
    else if (io->kind == BPSR_IO_RECEIVE)
        request->result = sim_receive(io->fd, &io->message);
    else
        request->result = 0;
}

static void complete(struct bpsr_core *core, struct request *request) {
    struct bpsr_io *io = request->io;
    int result = request->result != -EAGAIN ? request->result : -ECANCELED;
    sim_record(mix((uint64_t)io->fd << 8 | io->kind, (uint64_t)result));
    bpsr_list_remove(&request->watch.in_file);
    bpsr_list_remove(&request->in_stirred);
    request->state->requests--;
    sim_free(request);
    io->watch = NULL;
    bpsr_io_complete(core, io, result);
}

static void backend_submit(struct bpsr_core *core, struct bpsr_io *io) {
    struct state *state = core->backend_state;
    struct request *request = io->watch = sim_allocate(sizeof *request);
    *request = (struct request){.watch = {.fd = io->fd, .notify = stir_if_ready},
                                .state = state,
                                .io = io,
                                .file = file_find(io->fd, NULL),
                                .result = -EAGAIN};
    bpsr_list_init(&request->in_stirred);
    bpsr_list_append(&request->file->watches, &request->watch.in_file);
    state->requests++;
    if (state->is_prompt && io->kind == BPSR_IO_SEND)
        attempt(request);
    if (request->result != -EAGAIN)
        complete(core, request);
    else
        stir_if_ready(&request->watch);
}

static void backend_cancel(struct bpsr_core *core, struct bpsr_io *io) {
    struct request *request = io->watch;
    request->cancelled = true;
    if (request->state->is_prompt)
        complete(core, request);
    else
        stir(request);
}

static void backend_release(struct bpsr_core *core, struct bpsr_io *io) {
    (void)core;
    (void)io;
}

/* True if any completed. */
static bool serve_stirred(struct bpsr_core *core) {
    struct state *state = core->backend_state;
    struct bpsr_list batch;
    bool completed = false;
    bpsr_list_take(&batch, &state->stirred);
    for (struct bpsr_list *node; (node = bpsr_list_pop(&batch)) != NULL;) {
        struct request *request = BPSR_CONTAINER(node, struct request, in_stirred);
        if (!request->cancelled || dice_one_in(&world.dice, 2))
            attempt(request);
        if (request->result == -EAGAIN && !request->cancelled)
            continue;
        if (sometimes()) {
            stir(request);
        } else {
            complete(core, request);
            completed = true;
        }
    }
    return completed;
}

static void backend_wait(struct bpsr_core *core, int64_t timeout_ns) {
    const struct state *state = core->backend_state;
    int64_t deadline_ns = timeout_ns == BPSR_NEVER ? BPSR_NEVER : world.now_ns + timeout_ns;
    do {
        if (bpsr_list_empty(&state->stirred))
            thread_park(deadline_ns);
        else
            thread_yield();
    } while (!serve_stirred(core) && world.now_ns < deadline_ns);
}

#define SIMULATED_BACKEND                                                                          \
    {                                                                                              \
        .name = "simulated", .open = backend_open, .close = backend_close,                         \
        .submit = backend_submit, .cancel = backend_cancel, .release = backend_release,            \
        .wait = backend_wait,                                                                      \
    }

const struct bpsr_backend bpsr_backend_uring = SIMULATED_BACKEND;
const struct bpsr_backend bpsr_backend_libevent = SIMULATED_BACKEND;
