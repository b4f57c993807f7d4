/* One loop on one thread for each core in use. Its one wait covers descriptors, timers and mail.
 * Everything in a core, and everything that it owns, is touched by that core's thread alone. */
#ifndef BPSR_REACTOR_REACTOR_H
#define BPSR_REACTOR_REACTOR_H

#include "base/counters.h"
#include "base/heap.h"
#include "base/id.h"
#include "base/list.h"
#include "base/log.h"
#include "base/settings.h"
#include "reactor/arena.h"
#include "reactor/cards.h"
#include "reactor/io.h"
#include "reactor/lookout.h"
#include "reactor/mailbox.h"
#include "reactor/pool.h"
#include "reactor/wait.h"

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): it ends on a cache line. */
struct bpsr_core {
    struct bpsr_mailbox mailbox;
    struct bpsr_reactor *reactor;
    uint32_t index;
    uint32_t polls_left; /* Turns for which it looks for work without sleeping. */
    struct bpsr_lookout lookout;
    int64_t now_ns;                 /* Read once a turn; the only clock that protocol code sees. */
    int64_t stall_ns, stall_end_ns; /* The last time that it woke far too late. */
    struct bpsr_pool pool;
    struct bpsr_arena arena;
    struct bpsr_port *ports; /* See fabric.h. */
    struct bpsr_cards cards; /* As last found; see widening.c. */
    struct bpsr_counters counters;

    const struct bpsr_backend *backend;
    void *backend_state;
    struct bpsr_list completed, tasks;
    struct bpsr_heap timers;
    uint64_t timers_started;
    struct bpsr_io doorbell;
    struct bpsr_mail stop;

    pthread_t thread;
    struct bpsr_gate started;
    int start_error;
    bool stopping;
    uint8_t large_buffers; /* Of the pool's, that encryption holds. */
};

struct bpsr_reactor {
    struct bpsr_core *cores;
    uint32_t core_count;
    enum bpsr_io_choice io;
    int uring_error; /* Why io_uring wasn't used, as an errno value. */
    struct bpsr_log log;
    struct bpsr_id run; /* Zero until bpsr_reactor_note_run. */
    atomic_bool said_no_sharing, said_narrow;
    bool may_poll; /* The owner may set it before any link opens, if each core has a processor. */
    bool may_look_out; /* Likewise, if no quota would run out. */
};

/* One core for each CPU in a value of BPSR_REACTOR_CPUS; otherwise, if it names none. */
uint32_t bpsr_reactor_count(const char *cpus, int64_t otherwise);

/* From a thread that is not a reactor. Returns 0, or fills fault and leaves nothing to clean up.
 * cpus is such a value, and may be empty. Cores beyond its end keep the caller's affinity mask. */
int bpsr_reactor_start(struct bpsr_reactor *reactor, uint32_t core_count, const char *cpus,
                       enum bpsr_io_choice io, const struct bpsr_log *log,
                       struct bpsr_fault *fault);

/* Ends and joins the threads. Their owners must have closed everything that ran on them. */
void bpsr_reactor_stop(struct bpsr_reactor *reactor);
void bpsr_reactor_destroy(struct bpsr_reactor *reactor);

/* On core 0: the counters belong to this job, unless they already belong to an earlier one. */
void bpsr_reactor_note_run(struct bpsr_reactor *reactor, struct bpsr_id job);

/* After stopping: writes ROLE-NUMBER.json in the run's folder within directory, or logs why not.
 * An empty directory asks for nothing. */
void bpsr_reactor_write_counters(const struct bpsr_reactor *reactor, const char *directory,
                                 const char *role, uint32_t number, const struct bpsr_log *log);

/* The loop, for reactor.c: runs until core->stopping. */
void bpsr_core_run(struct bpsr_core *core);
bool bpsr_core_is_current(const struct bpsr_core *core);

/* If this process has only just been resumed, adds that to fault: it is the likelier cause. */
void bpsr_core_mention_stall(const struct bpsr_core *core, struct bpsr_fault *fault);

/* Data is streaming in, so more is microseconds away. Two reactors that slept and woke each other
 * at that pace would be taken by the kernel for one task, and be left on one processor. */
static inline void bpsr_core_expect_more(struct bpsr_core *core) {
    core->polls_left = core->reactor->may_poll ? 32 : 0;
}

/* A small call is all that it has, so that somebody is waiting for each step of it. */
static inline void bpsr_core_look_out(struct bpsr_core *core) {
    if (core->reactor->may_look_out)
        bpsr_lookout_begin(&core->lookout, core->now_ns);
}

/* The next turn comes without a sleep. */
static inline void bpsr_core_stay_awake(struct bpsr_core *core) {
    core->polls_left += core->polls_left == 0;
}

/* Core 0 owns what a process has only one of. */
static inline struct bpsr_core *bpsr_first_core(const struct bpsr_core *any) {
    return &any->reactor->cores[0];
}

/* Work for the end of this turn, which lets it gather whatever else the turn brings.
 * Zeroed, a task is idle. */
struct bpsr_task {
    struct bpsr_list node;
    void (*run)(struct bpsr_task *task);
};

/* Does nothing if the task is already due. */
void bpsr_task_schedule(struct bpsr_core *core, struct bpsr_task *task,
                        void (*run)(struct bpsr_task *task));
void bpsr_task_cancel(struct bpsr_task *task);

/* Fires once. Zeroed, a timer is stopped. */
struct bpsr_timer {
    struct bpsr_heap_node node;
    void (*fire)(struct bpsr_timer *timer);
};

/* Restarts a running timer. */
void bpsr_timer_start(struct bpsr_core *core, struct bpsr_timer *timer, int64_t delay_ns,
                      void (*fire)(struct bpsr_timer *timer));
void bpsr_timer_stop(struct bpsr_core *core, struct bpsr_timer *timer);

static inline bool bpsr_timer_running(const struct bpsr_timer *timer) {
    return bpsr_heap_holds(&timer->node);
}

#endif
