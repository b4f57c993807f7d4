/* Turns what workers say about themselves into ranks: who is still missing, who disagrees, and who
 * gets which rank. No I/O; for one thread. */
#ifndef BPSR_SCHED_ASSEMBLY_H
#define BPSR_SCHED_ASSEMBLY_H

#include "base/list.h"
#include "base/map.h"
#include "net/control.h"

enum {
    BPSR_ORIGIN_BYTES = 192
};

/* A value that all nodes which state it must state alike. */
struct bpsr_agreed {
    int32_t value;
    char origin[BPSR_ORIGIN_BYTES];
};

struct bpsr_terms {
    struct bpsr_agreed size, machine_count, server_count, partition_bytes, rdma, asynchronous;
};

/* Adds what a node states to terms. If it disagrees, they stay as they were. */
int bpsr_terms_agree(struct bpsr_terms *terms, const struct bpsr_application *application,
                     const char *origin, struct bpsr_fault *fault);

struct bpsr_applicant {
    struct bpsr_application application;
    char origin[BPSR_ORIGIN_BYTES]; /* Such as "node3, 192.0.2.7, pid 4242". */

    struct bpsr_list node;
    struct bpsr_claim {
        struct bpsr_map_node node;
        struct bpsr_applicant *owner;
    } rank_claim, machine_claim, local_rank_claim;
    struct bpsr_applicant *first_on_machine;
    uint32_t ranks_here, ranks_seated, machine; /* Kept by the first on each machine. */

    uint32_t local_rank, local_size; /* Set by bpsr_assembly_seat. */
};

struct bpsr_assembly {
    struct bpsr_terms terms;
    int32_t default_share; /* For servers that name none. */
    struct bpsr_list workers;
    struct bpsr_map claims;
    uint32_t worker_total, machine_total, full_machine_total;
};

/* own holds what the scheduler was given. */
void bpsr_assembly_init(struct bpsr_assembly *assembly, const struct bpsr_application *own);

/* Forgets the workers and their number, frees what it holds, and keeps the other terms. */
void bpsr_assembly_clear(struct bpsr_assembly *assembly);

/* Adds a worker, which must last until the seating, or explains why the job can't be. */
int bpsr_assembly_admit(struct bpsr_assembly *assembly, struct bpsr_applicant *worker,
                        struct bpsr_fault *fault);

bool bpsr_assembly_is_complete(const struct bpsr_assembly *assembly);

/* Adds such as "ranks 2, 3", unless it is complete. */
void bpsr_assembly_append_missing(const struct bpsr_assembly *assembly, char *out, size_t capacity);

/* Numbers a complete job's workers. ranks gets them in order, and machine_of each one's machine,
 * counted in the order of their lowest ranks. */
int bpsr_assembly_seat(struct bpsr_assembly *assembly, struct bpsr_applicant **ranks,
                       uint32_t *machine_of, struct bpsr_fault *fault);

#endif
