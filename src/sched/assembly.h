/* Turns what nodes say about themselves into a job: who is still missing, who disagrees, and who
 * gets which rank. No I/O; for one thread. */
#ifndef BPSR_SCHED_ASSEMBLY_H
#define BPSR_SCHED_ASSEMBLY_H

#include "base/list.h"
#include "net/control.h"

struct bpsr_applicant {
    struct bpsr_join join;
    char origin[192]; /* Such as "node3, 192.0.2.7, pid 4242". */

    struct bpsr_list node;
    struct bpsr_applicant *first_on_machine;
    /* Kept by the first on each machine. */
    uint32_t ranks_here, ranks_seated, machine;
    uint32_t servers_here;

    /* Set by bpsr_assembly_seat. */
    uint32_t number, local_rank, local_size;
};

/* A count that all nodes which state it must state alike. */
struct bpsr_agreed {
    int32_t value;
    const char *origin;
};

struct bpsr_assembly {
    struct bpsr_agreed size, machine_count, server_count, partition_bytes, rdma, asynchronous;
    int32_t default_share; /* For servers that name none; BPSR_UNSET has them measured. */
    struct bpsr_list workers, servers;
    uint32_t worker_total, server_total, machine_total, full_machine_total;
};

/* own holds the counts that the scheduler was given. */
void bpsr_assembly_init(struct bpsr_assembly *assembly, const struct bpsr_join *own);

/* Adds applicant, which must outlive the assembly's use, or explains why the job can't be. */
int bpsr_assembly_admit(struct bpsr_assembly *assembly, struct bpsr_applicant *applicant,
                        struct bpsr_fault *fault);

/* The part of that which binds a server that comes later, and so leaves the counts out. */
int bpsr_assembly_check_terms(struct bpsr_assembly *assembly,
                              const struct bpsr_applicant *applicant, struct bpsr_fault *fault);

/* Only before the seating. server must still outlive the assembly's use. */
void bpsr_assembly_remove_server(struct bpsr_assembly *assembly, struct bpsr_applicant *server);

bool bpsr_assembly_has_all_workers(const struct bpsr_assembly *assembly);
bool bpsr_assembly_is_complete(const struct bpsr_assembly *assembly);

/* Such as "ranks 2, 3 and 1 of 2 servers". The second supposes that so many servers are there. */
void bpsr_assembly_describe_missing(const struct bpsr_assembly *assembly, char *out,
                                    size_t capacity);
void bpsr_assembly_describe_missing_with(const struct bpsr_assembly *assembly, uint32_t servers,
                                         char *out, size_t capacity);

/* Numbers a complete job's nodes. seats gets them by number, and machine_of each rank's machine,
 * counted in the order of their lowest ranks. */
int bpsr_assembly_seat(struct bpsr_assembly *assembly, struct bpsr_applicant **seats,
                       uint32_t *machine_of, struct bpsr_fault *fault);

#endif
