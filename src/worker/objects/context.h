/* What every part of a rank may know: its settings, its place in the job, and how to report a
 * failure. The session fills it. */
#ifndef BPSR_WORKER_CONTEXT_H
#define BPSR_WORKER_CONTEXT_H

#include "net/member.h"
#include "worker/objects/locale.h"

struct bpsr_context {
    /* Fixed before the reactors start. */
    struct bpsr_settings settings;
    struct bpsr_log log;
    struct bpsr_compression compression; /* For gradients. */
    const struct bpsr_kernels *kernels;
    struct bpsr_core *core; /* Core 0. */

    /* Fixed before the job starts. */
    struct bpsr_roster roster;
    struct bpsr_local_ranks local_ranks;
    struct bpsr_locale *locale; /* Of all ranks. */
    uint32_t partition_bytes;
    uint32_t local_lanes; /* To each rank of this machine; 0 if the job has no relays. */
    bool sums_locally;
    bool may_lose_servers; /* It has a bpsr-server, or may be given one. */

    /* Core 0's. */
    struct bpsr_member *member;
    struct bpsr_fault fault; /* The job's. */
    bool is_leaving;
};

static inline bool bpsr_context_is_ending(const struct bpsr_context *context) {
    return context->fault.status != 0 || context->is_leaving;
}

#endif
