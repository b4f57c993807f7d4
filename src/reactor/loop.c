/* One core's loop, with its requests, tasks and timers. */
#include "reactor/reactor.h"

#include <sys/eventfd.h>

/* Receivers don't signal when a full ring has room, so its sender looks again this often. */
#define FULL_RING_RETRY_NS (50 * BPSR_MICROSECOND)
#define STALL_NS (500 * BPSR_MILLISECOND)

static _Thread_local const struct bpsr_core *current_core;

bool bpsr_core_is_current(const struct bpsr_core *core) {
    return current_core == core;
}

void bpsr_io_submit(struct bpsr_core *core, struct bpsr_io *io) {
    BPSR_ASSERT(bpsr_core_is_current(core) && !bpsr_io_busy(io));
    io->state = BPSR_IO_SUBMITTED;
    core->backend->submit(core, io);
}

void bpsr_io_cancel(struct bpsr_core *core, struct bpsr_io *io) {
    if (io->state == BPSR_IO_SUBMITTED)
        core->backend->cancel(core, io);
}

void bpsr_io_release(struct bpsr_core *core, struct bpsr_io *io) {
    BPSR_ASSERT(!bpsr_io_busy(io));
    core->backend->release(core, io);
}

void bpsr_io_complete(struct bpsr_core *core, struct bpsr_io *io, int result) {
    BPSR_ASSERT(io->state == BPSR_IO_SUBMITTED);
    io->state = BPSR_IO_COMPLETED;
    io->result = result;
    bpsr_list_append(&core->completed, &io->completed);
}

void bpsr_task_schedule(struct bpsr_core *core, struct bpsr_task *task,
                        void (*run)(struct bpsr_task *task)) {
    BPSR_ASSERT(bpsr_core_is_current(core));
    if (task->run == NULL)
        bpsr_list_append(&core->tasks, &task->node);
    task->run = run;
}

void bpsr_task_cancel(struct bpsr_task *task) {
    if (task->run != NULL)
        bpsr_list_remove(&task->node);
    task->run = NULL;
}

void bpsr_timer_start(struct bpsr_core *core, struct bpsr_timer *timer, int64_t delay_ns,
                      void (*fire)(struct bpsr_timer *timer)) {
    BPSR_ASSERT(bpsr_core_is_current(core));
    bpsr_timer_stop(core, timer);
    timer->fire = fire;
    bpsr_heap_insert(&core->timers, &timer->node, core->now_ns + bpsr_max(delay_ns, 1),
                     core->timers_started++);
}

void bpsr_timer_stop(struct bpsr_core *core, struct bpsr_timer *timer) {
    bpsr_heap_remove(&core->timers, &timer->node);
}

/* Only those that were there at the start, so that one busy socket can't starve the rest. */
static void run_completions(struct bpsr_core *core) {
    struct bpsr_list batch;
    bpsr_list_take(&batch, &core->completed);
    for (struct bpsr_list *node; (node = bpsr_list_pop(&batch)) != NULL;) {
        struct bpsr_io *io = BPSR_CONTAINER(node, struct bpsr_io, completed);
        io->state = BPSR_IO_IDLE;
        io->done(io, io->result);
    }
}

static void run_timers(struct bpsr_core *core) {
    while (core->timers.first != NULL && core->timers.first->key <= core->now_ns) {
        struct bpsr_timer *timer = BPSR_CONTAINER(core->timers.first, struct bpsr_timer, node);
        bpsr_timer_stop(core, timer);
        timer->fire(timer);
    }
}

static void run_tasks(struct bpsr_core *core) {
    for (struct bpsr_list *node; (node = bpsr_list_pop(&core->tasks)) != NULL;) {
        struct bpsr_task *task = BPSR_CONTAINER(node, struct bpsr_task, node);
        void (*run)(struct bpsr_task *) = task->run;
        task->run = NULL;
        run(task);
    }
}

static void doorbell_rang(struct bpsr_io *io, int result) {
    (void)result;
    struct bpsr_core *core = BPSR_CONTAINER(io, struct bpsr_core, doorbell);
    eventfd_t rings;
    eventfd_read(io->fd, &rings);
    if (!core->stopping)
        bpsr_io_submit(core, io);
}

static void wait_for_work(struct bpsr_core *core) {
    int64_t timeout_ns = bpsr_mailbox_flush(core) ? BPSR_NEVER : FULL_RING_RETRY_NS;
    bool polls = core->polls_left > 0;
    core->polls_left -= polls;
    if (polls || !bpsr_list_empty(&core->completed) ||
        bpsr_lookout_keep(&core->lookout, core->now_ns) || !bpsr_mailbox_doze(core))
        timeout_ns = 0;
    else if (core->timers.first != NULL)
        timeout_ns = bpsr_clamp(core->timers.first->key - core->now_ns, 0, timeout_ns);
    core->backend->wait(core, timeout_ns);
    bpsr_mailbox_wake(core);
    core->now_ns = bpsr_clock_ns();
    if (core->timers.first != NULL && core->now_ns - core->timers.first->key > STALL_NS) {
        core->stall_ns = core->now_ns - core->timers.first->key;
        core->stall_end_ns = core->now_ns;
    }
}

void bpsr_core_mention_stall(const struct bpsr_core *core, struct bpsr_fault *fault) {
    if (core->stall_ns > 0 && core->now_ns - core->stall_end_ns < BPSR_SECOND)
        bpsr_fault_reword(
            fault,
            "this process was stopped for about %.1f s, so its peers may have given up on it "
            "(BPSR_PEER_TIMEOUT): %s",
            bpsr_seconds(core->stall_ns), fault->text);
}

void bpsr_core_run(struct bpsr_core *core) {
    current_core = core;
    bpsr_list_init(&core->completed);
    bpsr_list_init(&core->tasks);
    core->doorbell = (struct bpsr_io){
        .kind = BPSR_IO_READABLE, .fd = core->mailbox.doorbell, .done = doorbell_rang};
    bpsr_io_submit(core, &core->doorbell);
    while (bpsr_io_busy(&core->doorbell)) {
        wait_for_work(core);
        bool is_idle = bpsr_list_empty(&core->completed);
        run_completions(core);
        is_idle &= !bpsr_mailbox_deliver(core);
        core->lookout.found_nothing = is_idle;
        run_timers(core);
        run_tasks(core);
        core->counters.turns++;
        if (core->stopping)
            bpsr_io_cancel(core, &core->doorbell);
    }
    bpsr_io_release(core, &core->doorbell);
    BPSR_ASSERT(core->timers.first == NULL && bpsr_list_empty(&core->completed));
}
