#include "topology.h"

#include <errno.h>

#include "base/host.h"
#include "support.h"

int topology_load(struct topology *topology) {
    if (hwloc_topology_init(&topology->hwloc) != 0)
        return errno;
    hwloc_topology_t hwloc = topology->hwloc;
    /* It would run on every CPU in turn, ours or not, to learn what Linux already says. */
    hwloc_topology_set_components(hwloc, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, "x86");
    topology->allowed = allocated(hwloc_bitmap_alloc());
    if (hwloc_topology_load(hwloc) != 0 ||
        hwloc_get_cpubind(hwloc, topology->allowed, HWLOC_CPUBIND_THREAD) != 0)
        return errno;
    hwloc_bitmap_and(topology->allowed, topology->allowed,
                     hwloc_topology_get_allowed_cpuset(hwloc));
    if (hwloc_bitmap_iszero(topology->allowed))
        return ENODEV;
    topology->has_quota = hwloc_topology_is_thissystem(hwloc) &&
                          bpsr_host_cpus(1) < hwloc_bitmap_weight(topology->allowed);
    return 0;
}

hwloc_obj_t topology_memory_of(const struct topology *topology, hwloc_const_bitmap_t cpus) {
    /* Where CPUs have several kinds of memory, hwloc lists the ordinary one first. */
    hwloc_obj_t memory = NULL;
    do
        memory = hwloc_get_next_obj_by_type(topology->hwloc, HWLOC_OBJ_NUMANODE, memory);
    while (memory != NULL && !hwloc_bitmap_isincluded(cpus, memory->cpuset));
    return memory;
}

static struct node *node_for(struct topology *topology, hwloc_obj_t memory) {
    for (int i = 0; i < topology->node_count; i++) {
        if (topology->nodes[i].memory == memory)
            return &topology->nodes[i];
    }
    topology->nodes =
        allocated(reallocarray(topology->nodes, topology->node_count + 1, sizeof(struct node)));
    topology->nodes[topology->node_count] = (struct node){.memory = memory};
    return &topology->nodes[topology->node_count++];
}

void topology_find_cores(struct topology *topology, hwloc_const_bitmap_t usable,
                         bool joins_siblings) {
    int depth = hwloc_get_type_or_below_depth(topology->hwloc,
                                              joins_siblings ? HWLOC_OBJ_CORE : HWLOC_OBJ_PU);
    for (hwloc_obj_t core = hwloc_get_obj_by_depth(topology->hwloc, depth, 0); core != NULL;
         core = core->next_cousin) {
        if (!hwloc_bitmap_intersects(core->cpuset, usable))
            continue;
        hwloc_bitmap_t cpus = allocated(hwloc_bitmap_alloc());
        hwloc_bitmap_and(cpus, core->cpuset, usable);
        struct node *node = node_for(topology, topology_memory_of(topology, cpus));
        node->cores =
            allocated(reallocarray(node->cores, node->core_count + 1, sizeof(hwloc_bitmap_t)));
        node->cores[node->core_count++] = cpus;
        topology->core_count++;
    }
}

void topology_free(struct topology *topology) {
    for (int i = 0; i < topology->node_count; i++) {
        for (int core = 0; core < topology->nodes[i].core_count; core++)
            hwloc_bitmap_free(topology->nodes[i].cores[core]);
        free(topology->nodes[i].cores);
    }
    free(topology->nodes);
    hwloc_bitmap_free(topology->allowed);
    if (topology->hwloc != NULL)
        hwloc_topology_destroy(topology->hwloc);
}

struct cpus_text cpus_text(hwloc_const_bitmap_t cpus) {
    struct cpus_text list;
    hwloc_bitmap_list_snprintf(list.text, sizeof list.text, cpus);
    return list;
}
