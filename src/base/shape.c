#include "base/shape.h"

#include "base/host.h"
#include "base/util.h"

struct bpsr_shape bpsr_shape_guess(const struct bpsr_settings *settings) {
    int64_t machines = bpsr_max(settings->machine_count, settings->slurm_node_count);
    int64_t ranks = bpsr_max(machines, 1) * bpsr_max(settings->byteps.local_size, 1);
    for (size_t i = 0; i < BPSR_LAUNCHERS; i++) {
        const struct bpsr_launcher_view *view = &settings->launchers[i];
        ranks = bpsr_max(ranks, view->size);
        if (view->local_size > 0)
            machines = bpsr_max(machines, view->size / view->local_size);
    }
    machines = bpsr_max(machines, 1);
    int64_t each = bpsr_max(ranks / machines, 1);
    int64_t for_rank = settings->encrypt ? bpsr_host_cipher_reactors(settings->interface, each) : 0;
    int64_t cores = settings->cores != BPSR_UNSET
                        ? settings->cores
                        : bpsr_worker_reactors_for(bpsr_host_cpus(each), for_rank);
    int64_t to_servers = bpsr_max(settings->server_count, 0) *
                         bpsr_server_reactors_for(bpsr_host_cpus(1), for_rank * each);
    /* It may sum for every machine, and relays its part of its own machine's lanes. */
    return (struct bpsr_shape){each, machines * cores + (machines * cores + to_servers) / each};
}

uint32_t bpsr_shape_local_rank(const struct bpsr_settings *settings) {
    int64_t local_rank = settings->byteps.local_rank;
    for (size_t i = 0; i < BPSR_LAUNCHERS && local_rank < 0; i++)
        local_rank = settings->launchers[i].local_rank;
    return (uint32_t)bpsr_max(local_rank, 0);
}
