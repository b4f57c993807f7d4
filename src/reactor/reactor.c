/* Starts and stops the cores' threads. */
#include "reactor/reactor.h"

#include <errno.h>
#include <fenv.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/host.h"
#include "base/parse.h"
#include "base/spool.h"
#include "base/text.h"
#include "base/util.h"

/* Lent to a new thread until it opens core->started. */
struct launch {
    struct bpsr_core *core;
    int cpu; /* Or BPSR_UNSET. */
    int pin_error;
};

/* The first core settles the back end for all, so that a process reports one. */
static int open_backend(struct bpsr_core *core) {
    struct bpsr_reactor *reactor = core->reactor;
    if (reactor->io != BPSR_IO_LIBEVENT && reactor->uring_error == 0) {
        core->backend = &bpsr_backend_uring;
        int error = core->backend->open(core);
        if (error == 0)
            return 0;
        reactor->uring_error = error;
        if (reactor->io == BPSR_IO_URING)
            return error;
    }
    core->backend = &bpsr_backend_libevent;
    return core->backend->open(core);
}

static void *core_thread(void *argument) {
    struct launch *launch = argument;
    struct bpsr_core *core = launch->core;
    /* First, so that the core's memory comes from that CPU's node. */
    if (launch->cpu != BPSR_UNSET)
        launch->pin_error = bpsr_host_pin_thread(launch->cpu);
    char name[16];
    snprintf(name, sizeof name, "bpsr-core-%u", core->index % BPSR_MAX_CORES);
    pthread_setname_np(pthread_self(), name);
    bpsr_spool_never_wait();
    /* A trainer may flush subnormals to zero, which threads inherit and which changes sums. */
    fesetenv(FE_DFL_ENV);
    /* A ring takes requests only from the thread that made it. */
    core->start_error = open_backend(core);
    bpsr_gate_open(&core->started);
    if (core->start_error == 0) {
        bpsr_core_run(core);
        core->backend->close(core);
    }
    core->counters.pool_bytes = core->pool.mapped_bytes;
    return NULL;
}

static int start_core(struct bpsr_core *core, int cpu, const struct bpsr_log *log) {
    struct launch launch = {.core = core, .cpu = cpu};
    int error = bpsr_thread_start(&core->thread, core_thread, &launch);
    if (error != 0)
        return error;
    bpsr_gate_wait(&core->started, BPSR_NEVER);
    if (launch.pin_error != 0)
        bpsr_log(log, BPSR_LOG_WARNING, "can't pin reactor %" PRIu32 " to CPU %d: %s", core->index,
                 cpu, bpsr_errno_text(launch.pin_error));
    if (core->start_error != 0)
        pthread_join(core->thread, NULL);
    return core->start_error;
}

static void stop_core(struct bpsr_mail *mail) {
    BPSR_CONTAINER(mail, struct bpsr_core, stop)->stopping = true;
}

static void stop_cores(struct bpsr_reactor *reactor, uint32_t count) {
    for (uint32_t i = 0; i < count; i++)
        bpsr_mail_post(&reactor->cores[i], &reactor->cores[i].stop, stop_core);
    for (uint32_t i = 0; i < count; i++)
        pthread_join(reactor->cores[i].thread, NULL);
}

static int start_cores(struct bpsr_reactor *reactor, const struct bpsr_cpu_list *pins,
                       const struct bpsr_log *log) {
    int error = 0;
    for (uint32_t i = 0; i < reactor->core_count; i++) {
        struct bpsr_core *core = &reactor->cores[i];
        *core = (struct bpsr_core){.reactor = reactor, .index = i, .mailbox.doorbell = -1};
        if (error == 0)
            error = bpsr_mailbox_open(&core->mailbox, reactor->core_count);
    }
    for (uint32_t i = 0; i < reactor->core_count && error == 0; i++) {
        error =
            start_core(&reactor->cores[i], (int)i < pins->count ? pins->cpus[i] : BPSR_UNSET, log);
        if (error != 0)
            stop_cores(reactor, i);
    }
    return error;
}

static int read_pins(const char *cpus, struct bpsr_cpu_list *pins, struct bpsr_fault *fault) {
    if (!bpsr_parse_cpus(cpus, pins) && cpus[0] != '\0') {
        bpsr_fail(fault, BPSR_ERR_CONFIG,
                  "BPSR_REACTOR_CPUS is \"%.80s\", but it must be a list of CPUs, such as 2,4-6",
                  cpus);
        bpsr_text_tame(fault->text);
        return fault->status;
    }
    for (int i = 0; i < pins->count; i++) {
        if (!bpsr_host_allows_cpu(pins->cpus[i]))
            return bpsr_fail(fault, BPSR_ERR_CONFIG,
                             "BPSR_REACTOR_CPUS names CPU %d, which is outside this process's "
                             "affinity mask; change it, or if the launcher set it, use --bind off",
                             pins->cpus[i]);
    }
    return 0;
}

uint32_t bpsr_reactor_count(const char *cpus, int64_t otherwise) {
    struct bpsr_cpu_list pins;
    return (uint32_t)(bpsr_parse_cpus(cpus, &pins) ? bpsr_min(pins.count, BPSR_MAX_CORES)
                                                   : otherwise);
}

static int refuse_to_start(uint32_t core_count, int error, struct bpsr_fault *fault) {
    return bpsr_fail(fault, BPSR_ERR_RESOURCE,
                     "can't start %" PRIu32 " reactors: %s; raise the limit, or lower BPSR_CORES",
                     core_count, bpsr_errno_text(error));
}

int bpsr_reactor_start(struct bpsr_reactor *reactor, uint32_t core_count, const char *cpus,
                       enum bpsr_io_choice io, const struct bpsr_log *log,
                       struct bpsr_fault *fault) {
    struct bpsr_cpu_list pins;
    if (read_pins(cpus, &pins, fault) != 0)
        return fault->status;
    int error = bpsr_spool_hold();
    if (error != 0)
        return refuse_to_start(core_count, error, fault);
    *reactor = (struct bpsr_reactor){.core_count = core_count, .io = io, .log = *log};
    reactor->cores =
        aligned_alloc(_Alignof(struct bpsr_core), core_count * sizeof(struct bpsr_core));
    if (reactor->cores == NULL) {
        bpsr_spool_release();
        return bpsr_fail_because(fault, BPSR_CAUSE_NO_MEMORY,
                                 "out of memory while starting reactors");
    }
    error = start_cores(reactor, &pins, log);
    if (error == 0) {
        if (reactor->uring_error != 0)
            bpsr_log(log, BPSR_LOG_INFO, "io_uring is unavailable (%s), so libevent serves",
                     bpsr_errno_text(reactor->uring_error));
        return 0;
    }
    bpsr_reactor_destroy(reactor);
    if (io == BPSR_IO_URING && reactor->uring_error != 0)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "BPSR_IO is uring, but io_uring is unavailable (%s): it needs Linux 6.1, "
                         "and containers often forbid it; unset BPSR_IO to use libevent",
                         bpsr_errno_text(error));
    return refuse_to_start(core_count, error, fault);
}

void bpsr_reactor_stop(struct bpsr_reactor *reactor) {
    stop_cores(reactor, reactor->core_count);
}

void bpsr_reactor_destroy(struct bpsr_reactor *reactor) {
    for (uint32_t i = 0; i < reactor->core_count; i++) {
        bpsr_mailbox_close(&reactor->cores[i].mailbox);
        bpsr_pool_destroy(&reactor->cores[i].pool);
        bpsr_arena_close(&reactor->cores[i].arena);
    }
    free(reactor->cores);
    reactor->cores = NULL;
    bpsr_spool_release();
}
