/* Decides, from the settings and the topology, whether and where a plan's children are bound. */
#include "plan.h"

#include <string.h>

#include "base/host.h"
#include "base/parse.h"
#include "base/text.h"
#include "base/util.h"
#include "net/endpoint.h"
#include "shares.h"
#include "support.h"

/* Any of these may narrow a trainer's mask before the library starts, and so exclude a pin. */
static const char *const openmp_variables[] = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY",
                                               "KMP_AFFINITY"};

static bool is_server(const struct plan *plan, const struct child_plan *child) {
    return child->command == &plan->server_command;
}

static struct demand demand_of(const struct plan *plan, const struct bpsr_settings *settings) {
    struct demand demand = {.rank_quota = (int)bpsr_max(settings->rank_quota, 0),
                            .root_quota = (int)bpsr_max(settings->root_quota, 0)};
    for (int i = 0; i < plan->child_count; i++) {
        demand.rank_count += plan->children[i].rank != BPSR_UNSET;
        demand.server_count += is_server(plan, &plan->children[i]);
    }
    return demand;
}

/* NULL if list can't be read. */
static hwloc_bitmap_t parse_cpus(const char *list) {
    struct bpsr_cpu_list parsed;
    if (!bpsr_parse_cpus(list, &parsed))
        return NULL;
    hwloc_bitmap_t cpus = allocated(hwloc_bitmap_alloc());
    for (int i = 0; i < parsed.count; i++)
        hwloc_bitmap_set(cpus, parsed.cpus[i]);
    return cpus;
}

/* Takes cpus. */
static void bind_child(const struct plan *plan, struct child_plan *child, hwloc_bitmap_t cpus) {
    child->binding.cpus = cpus;
    child->binding.memory = topology_memory_of(&plan->topology, cpus);
}

static void bind_as_listed(struct plan *plan, const char *lists, int rank_count) {
    char copy[BPSR_PATH_BYTES], *rest = copy;
    bpsr_text_copy(copy, sizeof copy, lists);
    for (struct child_plan *child = plan->children; child < plan->children + plan->child_count;
         child++) {
        if (child->rank == BPSR_UNSET)
            continue;
        if (rest == NULL)
            die(BPSR_EXIT_USAGE,
                "BYTEPS_VISIBLE_CPU_CORES has %d list%s for %d ranks; give each rank one, with "
                "colons between them",
                child->rank, bpsr_plural(child->rank), rank_count);
        char *list = strsep(&rest, ":");
        hwloc_bitmap_t cpus = parse_cpus(list);
        bpsr_text_tame(list);
        if (cpus == NULL)
            die(BPSR_EXIT_USAGE,
                "BYTEPS_VISIBLE_CPU_CORES gives %s \"%.80s\", but that must be a list of CPUs, "
                "such as 1,4-7",
                child->name, list);
        bind_child(plan, child, cpus);
        if (!hwloc_bitmap_isincluded(cpus, plan->topology.allowed))
            die(BPSR_EXIT_USAGE,
                "BYTEPS_VISIBLE_CPU_CORES gives %s CPUs %.80s, but this process may use only %s",
                child->name, list, cpus_text(plan->topology.allowed).text);
    }
}

static hwloc_bitmap_t usable_cpus(const struct topology *topology, const char *blacklist) {
    /* -1 is BytePS's default, which scripts copy. */
    if (blacklist[0] == '\0' || strcmp(blacklist, "-1") == 0)
        return allocated(hwloc_bitmap_dup(topology->allowed));
    hwloc_bitmap_t cpus = parse_cpus(blacklist);
    if (cpus == NULL) {
        char shown[80];
        bpsr_text_copy(shown, sizeof shown, blacklist);
        bpsr_text_tame(shown);
        die(BPSR_EXIT_USAGE,
            "BYTEPS_CPU_BLACKLIST is \"%s\", but it must be a list of CPUs, such as 1,4-7", shown);
    }
    hwloc_bitmap_andnot(cpus, topology->allowed, cpus);
    if (hwloc_bitmap_iszero(cpus)) {
        hwloc_bitmap_free(cpus);
        die(BPSR_EXIT_USAGE, "BYTEPS_CPU_BLACKLIST leaves no CPU: this process may use only %s",
            cpus_text(topology->allowed).text);
    }
    return cpus;
}

/* Why binding might cost more than it gains, or NULL. */
static const char *find_objection(const struct topology *topology, const struct share *shares,
                                  int count) {
    if (topology->node_count < 2)
        return "the CPUs are all on one NUMA node";
    if (topology->core_count < count)
        return "there are fewer cores than processes";
    if (topology->has_quota)
        return "the cgroup has a CPU quota, so other jobs probably share these cores";
    /* The slowest rank sets the pace, and unbound it would get an equal part of the machine. */
    for (int i = 0; i < count; i++) {
        if (4 * shares[i].core_count * count < 3 * topology->core_count)
            return "a process would get less than 3/4 of an equal part of the cores";
    }
    return NULL;
}

static int64_t cipher_reactors(const struct bpsr_settings *settings, int sharers) {
    struct bpsr_endpoint scheduler = {0};
    bpsr_text_copy(scheduler.host, sizeof scheduler.host, settings->root_host);
    bool encrypts = settings->encrypt && settings->root_host[0] != '\0' &&
                    !bpsr_endpoint_is_loopback(&scheduler);
    return encrypts ? bpsr_host_cipher_reactors(settings->interface, sharers) : 0;
}

/* How many reactors to pin in a share that the child has to itself: all of them, or none. */
static int count_pins(const struct bpsr_settings *settings, const struct share *share,
                      hwloc_const_bitmap_t cpus, bool server, int rank_count) {
    int64_t count = settings->cores;
    if (server) {
        count = count != BPSR_UNSET ? count : settings->server_cores;
        count = count != BPSR_UNSET
                    ? count
                    : bpsr_server_reactors_for(share->core_count, cipher_reactors(settings, 1));
        return count <= share->core_count ? (int)count : 0;
    }
    for (size_t i = 0; i < BPSR_COUNT(openmp_variables); i++) {
        if (getenv(openmp_variables[i]) != NULL)
            return 0;
    }
    count = count != BPSR_UNSET ? count
                                : bpsr_worker_reactors_for(hwloc_bitmap_weight(cpus),
                                                           cipher_reactors(settings, rank_count));
    /* A pinned reactor can't step aside, so the trainer needs as many cores again. */
    return 2 * count <= share->core_count ? (int)count : 0;
}

/* One on each of the last cores, since trainers fill theirs from the first. */
static void pin_reactors(struct binding *binding, const struct share *share, int count) {
    char list[BPSR_PATH_BYTES] = "";
    hwloc_bitmap_t *cores = share->node->cores + share->first_core + share->core_count - count;
    for (int i = 0; i < count; i++)
        bpsr_text_append(list, sizeof list, "%s%d", i > 0 ? "," : "", hwloc_bitmap_last(cores[i]));
    if (strlen(list) < sizeof binding->reactor_cpus)
        bpsr_text_copy(binding->reactor_cpus, sizeof binding->reactor_cpus, list);
}

static void bind_to_shares(struct plan *plan, const struct bpsr_settings *settings,
                           const struct demand *demand, const struct share *shares) {
    bool pins = plan->topology.core_count >= demand->rank_count + demand->server_count &&
                !plan->topology.has_quota && getenv("BPSR_REACTOR_CPUS") == NULL;
    const struct share *next_server = shares + demand->rank_count;
    for (int i = 0; i < plan->child_count; i++) {
        struct child_plan *child = &plan->children[i];
        bool server = is_server(plan, child);
        if (!server && child->rank == BPSR_UNSET)
            continue;
        const struct share *share = server ? next_server++ : &shares[child->rank];
        hwloc_bitmap_t cpus = allocated(hwloc_bitmap_alloc());
        for (int core = 0; core < share->core_count; core++)
            hwloc_bitmap_or(cpus, cpus, share->node->cores[share->first_core + core]);
        bind_child(plan, child, cpus);
        if (pins)
            pin_reactors(&child->binding, share,
                         count_pins(settings, share, cpus, server, demand->rank_count));
    }
}

static const char *bind_by_topology(struct plan *plan, const struct bpsr_settings *settings,
                                    const struct demand *demand, bool asked) {
    struct topology *topology = &plan->topology;
    hwloc_bitmap_t usable = usable_cpus(topology, settings->cpu_blacklist);
    topology_find_cores(topology, usable, settings->multithreaded_cpu != 0);
    struct share *shares = shares_divide(topology, demand);
    const char *objection =
        asked ? NULL : find_objection(topology, shares, demand->rank_count + demand->server_count);
    if (objection == NULL)
        bind_to_shares(plan, settings, demand, shares);
    /* The blacklist holds even for those that get no cores of their own. */
    for (int i = 0; i < plan->child_count && !hwloc_bitmap_isequal(usable, topology->allowed);
         i++) {
        if (plan->children[i].binding.cpus == NULL)
            plan->children[i].binding.cpus = allocated(hwloc_bitmap_dup(usable));
    }
    free(shares);
    hwloc_bitmap_free(usable);
    return objection;
}

const char *plan_affinity(struct plan *plan, const struct bpsr_settings *settings) {
    struct demand demand = demand_of(plan, settings);
    if (demand.rank_count == 0)
        return "a daemon on its own keeps the whole machine";
    if (plan->child_count > 1 && settings->reactor_cpus[0] != '\0')
        fprintf(stderr,
                "%s: ignoring BPSR_REACTOR_CPUS, which would put all processes on the same CPUs\n",
                launcher_name());
    if (plan->child_count > 1 || settings->reactor_cpus[0] == '\0')
        unsetenv("BPSR_REACTOR_CPUS");
    if (settings->numa_on == 0)
        return "binding is off";

    bool listed = settings->visible_cpus[0] != '\0';
    bool asked = settings->numa_on == 1 || listed || demand.rank_quota > 0 || demand.root_quota > 0;
    int error = topology_load(&plan->topology);
    if (error != 0 && (asked || settings->cpu_blacklist[0] != '\0'))
        die(BPSR_EXIT_FAILED, "hwloc can't read this machine's topology: %s; try --bind off",
            bpsr_errno_text(error));
    if (error != 0)
        return "hwloc can't read this machine's topology";
    if (!listed)
        return bind_by_topology(plan, settings, &demand, asked);
    bind_as_listed(plan, settings->visible_cpus, demand.rank_count);
    return NULL;
}
