/* Threads as coroutines, with the calls that start, join, block and wake them. */
#include "internal.h"

#include <errno.h>
#include <linux/futex.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <ucontext.h>

#include "sanitizer.h"

enum {
    STACK_BYTES = 512 * 1024,
    GUARD_BYTES = 64 * 1024,
};

/* The engine is built with its thread-local variables in this section, and each thread has a copy
 * of that, which is in place while it runs. */
extern char locals_start[] __asm__("__start_sim_thread_locals");
extern char locals_end[] __asm__("__stop_sim_thread_locals");

struct stack {
    struct stack *next_spare;
    char *bottom;
};

struct sim_thread {
    struct bpsr_list in_process;
    struct sim_process *process;
    void *(*run)(void *argument);
    void *argument;
    struct sim_event turn;
    bool started, parked, finished;
    struct sim_thread *joiner;
    const void *futex;
    struct stack *stack;
    sigjmp_buf context;
    char locals[];
};

static struct sim_thread *current;
static struct stack *spare_stacks;
static char *initial_locals;

/* The real thread, which runs the events. */
static sigjmp_buf home;
static const void *home_bottom;
static size_t home_bytes;

static size_t locals_bytes(void) {
    return (uintptr_t)locals_end - (uintptr_t)locals_start;
}

struct sim_thread *thread_current(void) {
    return current;
}

struct sim_process *sim_current_process(void) {
    return current != NULL ? current->process : NULL;
}

/* ---- Switching. swapcontext would make a system call each time. ---- */

static struct stack *take_stack(void) {
    struct stack *stack = spare_stacks;
    if (stack != NULL) {
        spare_stacks = stack->next_spare;
        return stack;
    }
    stack = malloc(sizeof *stack);
    char *memory = mmap(NULL, GUARD_BYTES + STACK_BYTES, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stack == NULL || memory == MAP_FAILED || mprotect(memory, GUARD_BYTES, PROT_NONE) != 0)
        sim_fail("the simulator has no memory for a stack");
    stack->bottom = memory + GUARD_BYTES;
    return stack;
}

static void bury(struct sim_thread *thread) {
    thread->finished = true;
    thread->parked = false;
    world_unschedule(&thread->turn);
    bpsr_list_remove(&thread->in_process);
    thread->stack->next_spare = spare_stacks;
    spare_stacks = thread->stack;
}

static void switch_home(void) {
    void *fake_stack = NULL;
    int error = errno;
    if (sigsetjmp(current->context, 0) == 0) {
        sanitizer_leave_stack(current->finished ? NULL : &fake_stack, home_bottom, home_bytes);
        siglongjmp(home, 1);
    }
    sanitizer_enter_stack(fake_stack, NULL, NULL);
    errno = error;
}

static void enter(void) {
    sanitizer_enter_stack(NULL, &home_bottom, &home_bytes);
    current->run(current->argument);
    if (current->joiner != NULL)
        thread_wake(current->joiner);
    current->finished = true;
    switch_home();
}

static _Noreturn void launch(struct sim_thread *thread, void **fake_stack) {
    static ucontext_t context;
    thread->started = true;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = thread->stack->bottom, .ss_size = STACK_BYTES};
    makecontext(&context, enter, 0);
    sanitizer_leave_stack(fake_stack, thread->stack->bottom, STACK_BYTES);
    setcontext(&context);
    abort();
}

static void switch_to_current(void) {
    void *fake_stack = NULL;
    if (sigsetjmp(home, 0) == 0) {
        if (!current->started)
            launch(current, &fake_stack);
        sanitizer_leave_stack(&fake_stack, current->stack->bottom, STACK_BYTES);
        siglongjmp(current->context, 1);
    }
    sanitizer_enter_stack(fake_stack, NULL, NULL);
}

static void take_turn(struct sim_event *event) {
    struct sim_thread *thread = BPSR_CONTAINER(event, struct sim_thread, turn);
    thread->parked = false;
    if (thread->process->stopped_until_ns > world.now_ns) {
        sim_schedule(
            event, thread->process->stopped_until_ns + world_delay_ns(world.weather.scheduling_ns),
            take_turn);
        return;
    }
    current = thread;
    memcpy(locals_start, thread->locals, locals_bytes());
    switch_to_current();
    memcpy(thread->locals, locals_start, locals_bytes());
    current = NULL;
    if (thread->finished)
        bury(thread);
}

/* ---- Scheduling ---- */

static void run_after(struct sim_thread *thread, int64_t earliest_ns) {
    sim_schedule(&thread->turn, earliest_ns + world_delay_ns(world.weather.scheduling_ns),
                 take_turn);
}

struct sim_thread *thread_start(struct sim_process *process, int64_t delay_ns,
                                void *(*run)(void *argument), void *argument) {
    if (initial_locals == NULL && (initial_locals = malloc(locals_bytes())) != NULL)
        memcpy(initial_locals, locals_start, locals_bytes());
    if (initial_locals == NULL)
        sim_fail("the simulator has no memory for a thread");
    struct sim_thread *thread = sim_allocate(sizeof *thread + locals_bytes());
    thread->process = process;
    thread->run = run;
    thread->argument = argument;
    thread->stack = take_stack();
    memcpy(thread->locals, initial_locals, locals_bytes());
    bpsr_list_append(&process->threads, &thread->in_process);
    run_after(thread, world.now_ns + delay_ns);
    return thread;
}

void sim_start_thread(void *(*run)(void *argument), void *argument) {
    thread_start(current->process, 0, run, argument);
}

void thread_park(int64_t deadline_ns) {
    current->parked = true;
    if (deadline_ns != BPSR_NEVER)
        run_after(current, bpsr_max(deadline_ns, world.now_ns));
    switch_home();
}

void thread_wake(struct sim_thread *thread) {
    if (!thread->parked)
        return;
    thread->parked = false;
    run_after(thread, world.now_ns);
}

void sim_sleep(int64_t duration_ns) {
    run_after(current, world.now_ns + duration_ns);
    switch_home();
}

void thread_yield(void) {
    sim_sleep(0);
}

void thread_maybe_yield(void) {
    if (current != NULL && dice_one_in(&world.dice, world.weather.preempt_odds))
        thread_yield();
}

int threads_kill(struct sim_process *process) {
    int count = 0;
    BPSR_LIST_EACH (node, &process->threads) {
        struct sim_thread *thread = BPSR_CONTAINER(node, struct sim_thread, in_process);
        if (thread != current) {
            bury(thread);
            count++;
        }
    }
    return count;
}

static struct sim_thread *main_thread(const struct sim_process *process) {
    return BPSR_CONTAINER(process->threads.next, struct sim_thread, in_process);
}

void sim_signal(struct sim_process *process, void (*handler)(void *argument), void *argument) {
    process->handler = handler;
    process->handler_argument = argument;
    if (main_thread(process)->futex != NULL)
        thread_wake(main_thread(process));
}

static void handle_signal(void) {
    struct sim_process *process = current->process;
    void (*handler)(void *argument) = process->handler;
    if (handler == NULL || current != main_thread(process))
        return;
    process->handler = NULL;
    handler(process->handler_argument);
}

/* ---- Stand-ins ---- */

LIBC(int, pthread_create,
     (struct sim_thread * *thread, const void *attributes, void *(*run)(void *argument),
      void *argument)) {
    (void)attributes;
    if (shortage_strikes(&current->process->memory_shortage))
        return EAGAIN;
    *thread = thread_start(current->process, 0, run, argument);
    return 0;
}

LIBC(int, pthread_join, (struct sim_thread * thread, void **result)) {
    (void)result;
    thread->joiner = current;
    while (!thread->finished)
        thread_park(BPSR_NEVER);
    return 0;
}

LIBC(int, pthread_detach, (struct sim_thread * thread)) {
    (void)thread;
    return 0;
}

LIBC(int, pthread_setname_np, (pthread_t thread, const char *name)) {
    (void)thread;
    (void)name;
    return 0;
}

LIBC(int, pthread_sigmask, (int how, const sigset_t *mask, sigset_t *before)) {
    (void)how;
    (void)mask;
    if (before != NULL)
        sigemptyset(before);
    return 0;
}

static long futex_wait(const _Atomic uint32_t *word, uint32_t value,
                       const struct timespec *deadline) {
    thread_maybe_yield();
    handle_signal();
    if (*word != value)
        return refuse_with(EAGAIN);
    current->futex = word;
    thread_park(deadline != NULL ? deadline->tv_sec * BPSR_SECOND + deadline->tv_nsec : BPSR_NEVER);
    current->futex = NULL;
    return 0;
}

static void wake_within(const struct sim_process *process, const void *word) {
    BPSR_LIST_EACH (node, &process->threads) {
        struct sim_thread *thread = BPSR_CONTAINER(node, struct sim_thread, in_process);
        if (thread->futex == word)
            thread_wake(thread);
    }
}

static long futex_wake(const void *word, bool is_private) {
    if (is_private) {
        wake_within(current->process, word);
    } else {
        BPSR_LIST_EACH_OF (struct sim_process, in_world, process, &world.processes)
            wake_within(process, word);
    }
    thread_maybe_yield();
    return 0;
}

LIBC(int, sched_yield, (void)) {
    sim_sleep(50 * BPSR_MICROSECOND);
    return 0;
}

LIBC(long, syscall, (long number, ...)) {
    if (number != SYS_futex)
        sim_fail("the simulator has no system call %ld", number);
    va_list arguments;
    va_start(arguments, number);
    const _Atomic uint32_t *word = va_arg(arguments, const _Atomic uint32_t *);
    int operation = va_arg(arguments, int);
    uint32_t value = va_arg(arguments, uint32_t);
    const struct timespec *deadline = va_arg(arguments, const struct timespec *);
    va_end(arguments);
    if ((operation & FUTEX_CMD_MASK) == FUTEX_WAKE)
        return futex_wake(word, operation & FUTEX_PRIVATE_FLAG);
    if ((operation & FUTEX_CMD_MASK) != FUTEX_WAIT_BITSET)
        sim_fail("the simulator has no futex operation %d", operation);
    return futex_wait(word, value, deadline);
}
