/* This machine's cores, by NUMA node, as hwloc sees them. */
#ifndef BPSR_RUN_TOPOLOGY_H
#define BPSR_RUN_TOPOLOGY_H

#include <hwloc.h>
#include <stdbool.h>

struct node {
    hwloc_obj_t memory;    /* NULL for cores whose own memory the cpuset forbids. */
    hwloc_bitmap_t *cores; /* The usable CPUs of each, with neighbours together. Never empty. */
    int core_count;
};

/* Starts zeroed, and may be freed in any state. */
struct topology {
    hwloc_topology_t hwloc;
    hwloc_bitmap_t allowed; /* This process's affinity mask, within its cpuset. */
    bool has_quota;         /* The cgroup grants less time than those CPUs have. */
    struct node *nodes;
    int node_count, core_count;
};

/* Fills all but the nodes. Returns 0 or an errno. */
int topology_load(struct topology *topology);

/* Fills the nodes from the usable CPUs. Without joins_siblings, each CPU counts as a core. */
void topology_find_cores(struct topology *topology, hwloc_const_bitmap_t usable,
                         bool joins_siblings);

/* The node that holds all of cpus, or NULL. */
hwloc_obj_t topology_memory_of(const struct topology *topology, hwloc_const_bitmap_t cpus);

void topology_free(struct topology *topology);

/* Such as "0-3,8". */
struct cpus_text {
    char text[4096];
};
struct cpus_text cpus_text(hwloc_const_bitmap_t cpus);

#endif
