#include "binding.h"

#include <errno.h>

#include "plan.h"
#include "support.h"

/* A preference, so that a full node spills over. Where a container forbids it, pages still land on
 * the node that first touches them. A policy that the user chose, as with numactl, stays. */
static void prefer_memory(hwloc_topology_t hwloc, hwloc_obj_t memory) {
    const int flags = HWLOC_MEMBIND_THREAD | HWLOC_MEMBIND_BYNODESET;
    hwloc_bitmap_t nodes = allocated(hwloc_bitmap_alloc());
    hwloc_membind_policy_t policy;
    if (hwloc_get_membind(hwloc, nodes, &policy, flags) == 0 && policy == HWLOC_MEMBIND_FIRSTTOUCH)
        hwloc_set_membind(hwloc, memory->nodeset, HWLOC_MEMBIND_BIND, flags);
    hwloc_bitmap_free(nodes);
}

void binding_apply(const struct binding *binding, const struct topology *topology,
                   const char *name) {
    if (binding->cpus == NULL)
        return;
    if (!hwloc_topology_is_thissystem(topology->hwloc)) {
        fprintf(stderr, "%s: can't bind %s: the HWLOC_ variables describe another machine\n",
                launcher_name(), name);
        return;
    }
    if (hwloc_set_cpubind(topology->hwloc, binding->cpus, HWLOC_CPUBIND_THREAD) != 0) {
        fprintf(stderr, "%s: can't bind %s: %s\n", launcher_name(), name, bpsr_errno_text(errno));
        return;
    }
    if (binding->memory != NULL)
        prefer_memory(topology->hwloc, binding->memory);
    if (binding->reactor_cpus[0] != '\0')
        export_text("BPSR_REACTOR_CPUS", binding->reactor_cpus);
}

void binding_print(const struct binding *binding, const char *name, FILE *out) {
    if (binding->cpus == NULL) {
        fprintf(out, "%s: not bound\n", name);
        return;
    }
    fprintf(out, "%s: CPUs %s", name, cpus_text(binding->cpus).text);
    if (binding->memory != NULL)
        fprintf(out, "; node %u", binding->memory->os_index);
    if (binding->reactor_cpus[0] != '\0')
        fprintf(out, "; reactors %s", binding->reactor_cpus);
    fputc('\n', out);
}
