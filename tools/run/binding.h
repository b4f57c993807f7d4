/* Where one child runs. */
#ifndef BPSR_RUN_BINDING_H
#define BPSR_RUN_BINDING_H

#include <stdio.h>

#include "base/settings.h"
#include "topology.h"

/* Zeroed, it leaves the child where the launcher is. */
struct binding {
    hwloc_bitmap_t cpus;                /* Owned. */
    hwloc_obj_t memory;                 /* The node that holds them all, or NULL. */
    char reactor_cpus[BPSR_TEXT_BYTES]; /* For BPSR_REACTOR_CPUS; may be empty. */
};

/* Binds the calling process, which is the child called name. A refusal costs only a warning. */
void binding_apply(const struct binding *binding, const struct topology *topology,
                   const char *name);

/* One line, such as "rank 0: CPUs 0-3,8-11; node 0; reactors 11". */
void binding_print(const struct binding *binding, const char *name, FILE *out);

#endif
