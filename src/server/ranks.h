/* A job's ranks, as every core of a server sees them. It never changes. */
#ifndef BPSR_SERVER_RANKS_H
#define BPSR_SERVER_RANKS_H

#include "net/control.h"

struct bpsr_ranks {
    uint32_t size, machine_count;
    uint32_t *machine_of;
    uint16_t *summing_order;
    struct bpsr_host_name *host_names; /* By machine. */
    uint32_t own_machine; /* Whose relay the server is; BPSR_NO_MACHINE in a bpsr-server. */
    uint32_t local_size;
};

/* False without the memory. Destroying is safe either way, and for one that is only zeroed. */
bool bpsr_ranks_init(struct bpsr_ranks *ranks, const struct bpsr_roster *roster);
void bpsr_ranks_destroy(struct bpsr_ranks *ranks);

/* Into the order of a sum: machine by machine, and by rank within each. */
void bpsr_ranks_sort(uint16_t *ranks, uint32_t count, const uint32_t *machine_of);

#endif
