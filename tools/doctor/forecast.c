#include "forecast.h"

#include <math.h>

#include "base/util.h"
#include "sched/placement.h"

/* Shares don't depend on rates, so the slowest of each kind sets the pace. */
static double slowest(const struct network *network, uint32_t first, uint32_t end) {
    double least = INFINITY;
    for (uint32_t number = first; number < end; number++) {
        if (site_rate(&network->nodes[number]) > 0)
            least = fmin(least, site_rate(&network->nodes[number]));
    }
    return least;
}

/* A server's link carries its share of every machine's tensor. A machine's carries the rest of its
 * own, and its share of the others'. At equal rates, both times are the limit of bpsr(7). */
static double seconds_per_gib(const struct network *network, uint32_t servers) {
    uint32_t machines = network->machines;
    double machine_weight =
        network->workers_sum ? bpsr_machine_weight(machines, servers * BPSR_WHOLE_SHARE) : 0;
    double server_weight =
        servers > 0 ? bpsr_server_weight(machines, servers * BPSR_WHOLE_SHARE, BPSR_WHOLE_SHARE)
                    : 0;
    double total = machines * machine_weight + servers * server_weight;
    double machine_load = 1 + ((double)machines - 2) * machine_weight / total;
    double server_load = machines * server_weight / total;
    double server_rate = slowest(network, network->ranks, network_node_count(network));
    if (servers > network->spare_servers)
        server_rate = fmin(server_rate, network_usual_rate(network));
    return (double)BPSR_GIB *
           fmax(machine_load / slowest(network, 0, network->ranks), server_load / server_rate);
}

struct forecast forecast_make(const struct network *network) {
    struct forecast forecast = {0};
    if (network_usual_rate(network) == 0)
        return forecast;
    uint32_t now = network->spare_servers, machines = network->machines;
    const uint32_t choices[FORECAST_ROWS] = {now, now + 1, machines / 4, machines / 2, machines};
    for (size_t i = 0; i < FORECAST_ROWS; i++) {
        if (i > 0 &&
            (choices[i] <= forecast.rows[forecast.count - 1].servers || choices[i] > machines))
            continue;
        struct forecast_row *row = &forecast.rows[forecast.count++];
        row->servers = choices[i];
        row->seconds_per_gib = seconds_per_gib(network, row->servers);
        row->gain = forecast.rows[0].seconds_per_gib / row->seconds_per_gib;
    }
    return forecast;
}
