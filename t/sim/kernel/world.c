/* Time, events, processes and the trace. */
#include "internal.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>

#include "base/text.h"

struct sim_world world;

void sim_begin(uint64_t seed, const struct sim_weather *weather, bool verbose) {
    world = (struct sim_world){
        .weather = *weather, .dice = {seed}, .verbose = verbose, .now_ns = BPSR_SECOND};
    bpsr_list_init(&world.processes);
    network_begin();
    openssl_begin(seed);
}

uint64_t sim_end(void) {
    BPSR_LIST_EACH (node, &world.processes) {
        sim_kill(BPSR_CONTAINER(node, struct sim_process, in_world));
    }
    memory_sweep();
    return world.trace;
}

/* ---- The trace ---- */

void sim_record(uint64_t fact) {
    world.trace = mix(world.trace + (uint64_t)world.now_ns, fact);
}

BPSR_PRINTF(2, 0)
static void print_line(FILE *out, const char *format, va_list arguments) {
    const struct sim_process *process = sim_current_process();
    fprintf(out, "%11.6f %-9s ", bpsr_seconds(world.now_ns), process != NULL ? process->name : "");
    vfprintf(out, format, arguments);
    fputc('\n', out);
}

void sim_say(const char *format, ...) {
    if (!world.verbose)
        return;
    va_list arguments;
    va_start(arguments, format);
    print_line(stdout, format, arguments);
    va_end(arguments);
}

void sim_fail(const char *format, ...) {
    fflush(stdout);
    va_list arguments;
    va_start(arguments, format);
    print_line(stderr, format, arguments);
    va_end(arguments);
    abort();
}

/* ---- Events ---- */

int64_t sim_now_ns(void) {
    return world.now_ns;
}

int64_t world_delay_ns(int64_t usual_ns) {
    bool hiccup = dice_one_in(&world.dice, world.weather.hiccup_odds);
    return dice_between(&world.dice, usual_ns / 16 + 1,
                        hiccup ? world.weather.hiccup_ns : usual_ns);
}

void world_unschedule(struct sim_event *event) {
    bpsr_heap_remove(&world.events, &event->node);
}

void sim_schedule(struct sim_event *event, int64_t at_ns, void (*fire)(struct sim_event *event)) {
    world_unschedule(event);
    event->fire = fire;
    bpsr_heap_insert(&world.events, &event->node, bpsr_max(at_ns, world.now_ns),
                     world.events_scheduled++);
}

bool sim_run(int64_t deadline_ns) {
    while (!bpsr_list_empty(&world.processes)) {
        if (world.events.first == NULL || world.events.first->key > deadline_ns) {
            world.now_ns = deadline_ns;
            return false;
        }
        struct sim_event *event = BPSR_CONTAINER(world.events.first, struct sim_event, node);
        world.now_ns = event->node.key;
        world_unschedule(event);
        event->fire(event);
    }
    return true;
}

/* ---- Processes ---- */

static void *run_process(void *argument) {
    struct sim_process *process = argument;
    process->main(process->argument);
    int threads = threads_kill(process), files = files_close(process);
    if (threads > 0 || files > 0 || process->mappings > 0 || process->blocks > 0)
        sim_fail("leak: it ended with %d threads, %d descriptors, %d mappings and %d blocks (such "
                 "as one of %zu bytes)",
                 threads, files, (int)process->mappings, (int)process->blocks,
                 memory_example(process));
    sim_say("ends");
    process->ended = true;
    bpsr_list_remove(&process->in_world);
    return NULL;
}

struct sim_process *sim_spawn(const char *name, int host, int64_t delay_ns,
                              void (*main)(void *argument), void *argument) {
    struct sim_process *process = sim_allocate(sizeof *process);
    *process = (struct sim_process){
        .pid = 1000 + world.processes_spawned++, .host = host, .main = main, .argument = argument};
    bpsr_text_copy(process->name, sizeof process->name, name);
    bpsr_list_init(&process->threads);
    bpsr_list_append(&world.processes, &process->in_world);
    thread_start(process, delay_ns, run_process, process);
    return process;
}

void sim_kill(struct sim_process *process) {
    if (process->ended)
        return;
    threads_kill(process);
    files_close(process);
    process->ended = true;
    bpsr_list_remove(&process->in_world);
}

bool shortage_strikes(struct sim_shortage *shortage) {
    if (shortage->refused == 0 || shortage->granted-- > 0)
        return false;
    shortage->refused--;
    return true;
}

int refuse_with(int error) {
    errno = error;
    return -1;
}
