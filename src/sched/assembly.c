#include "sched/assembly.h"

#include <stdlib.h>

static struct bpsr_applicant *applicant_of(const struct bpsr_list *node) {
    return BPSR_CONTAINER(node, struct bpsr_applicant, node);
}

void bpsr_assembly_init(struct bpsr_assembly *assembly, const struct bpsr_join *own) {
    static const char origin[] = "the scheduler";
    *assembly = (struct bpsr_assembly){.size = {BPSR_UNSET, origin},
                                       .machine_count = {own->machine_count, origin},
                                       .server_count = {own->server_count, origin},
                                       .partition_bytes = {own->partition_bytes, origin},
                                       .rdma = {BPSR_UNSET, origin},
                                       .asynchronous = {own->asynchronous, origin},
                                       .default_share = own->share};
    bpsr_list_init(&assembly->workers);
    bpsr_list_init(&assembly->servers);
}

/* ---- Admitting ---- */

static int agree(struct bpsr_agreed *agreed, int32_t value, const char *what,
                 const struct bpsr_applicant *applicant, struct bpsr_fault *fault) {
    if (agreed->value == BPSR_UNSET)
        *agreed = (struct bpsr_agreed){value, applicant->origin};
    if (value == BPSR_UNSET || value == agreed->value)
        return 0;
    return bpsr_fail(fault, BPSR_ERR_CONFIG,
                     "%s is %d on one node (%s) but %d on another (%s); set it alike everywhere",
                     what, agreed->value, agreed->origin, value, applicant->origin);
}

static int check_pair(const struct bpsr_applicant *old, const struct bpsr_applicant *new,
                      struct bpsr_fault *fault) {
    const struct bpsr_join *a = &old->join, *b = &new->join;
    if ((a->rank == BPSR_UNSET) != (b->rank == BPSR_UNSET))
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "one worker (%s) was given a rank and another (%s) wasn't; start all "
                         "workers the same way",
                         (a->rank != BPSR_UNSET ? old : new)->origin,
                         (a->rank != BPSR_UNSET ? new : old)->origin);
    if (a->rank != BPSR_UNSET && a->rank == b->rank)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "two workers (%s, and %s) both claim rank %d; give each its own",
                         old->origin, new->origin, a->rank);
    if (a->size != BPSR_UNSET || !bpsr_id_equal(a->machine, b->machine))
        return 0;
    if (a->local_rank == b->local_rank && a->machine_id != BPSR_UNSET)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "two workers (%s, and %s) both claim DMLC_WORKER_ID %d with local rank "
                         "%d; give each machine its own DMLC_WORKER_ID",
                         old->origin, new->origin, a->machine_id, a->local_rank);
    if (a->local_rank == b->local_rank)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "two workers on one machine (%s, and %s) both claim BYTEPS_LOCAL_RANK %d; "
                         "give each its own, or tell them apart with DMLC_WORKER_ID",
                         old->origin, new->origin, a->local_rank);
    return agree(&(struct bpsr_agreed){a->local_size, old->origin}, b->local_size,
                 "one machine's BYTEPS_LOCAL_SIZE", new, fault);
}

/* Without a size from a launcher, the job is DMLC_NUM_WORKER machines of so many ranks each. */
static int check_machines(const struct bpsr_assembly *assembly,
                          const struct bpsr_applicant *applicant, struct bpsr_fault *fault) {
    int32_t count = assembly->machine_count.value;
    if (count == BPSR_UNSET)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "no node says how large the job is; set DMLC_NUM_WORKER, or give "
                         "bpsr-sched --workers");
    if (applicant->join.machine_id >= count && applicant->join.rank == BPSR_UNSET)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "a worker (%s) has DMLC_WORKER_ID %d, but DMLC_NUM_WORKER is %d (%s) and "
                         "ids count from 0",
                         applicant->origin, applicant->join.machine_id, count,
                         assembly->machine_count.origin);
    if (assembly->machine_total > (uint32_t)count || assembly->worker_total > BPSR_MAX_RANKS)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "a worker (%s) is one too many: DMLC_NUM_WORKER is %d (%s), and a job has "
                         "at most %d ranks",
                         applicant->origin, count, assembly->machine_count.origin, BPSR_MAX_RANKS);
    return 0;
}

static int admit_worker(struct bpsr_assembly *assembly, struct bpsr_applicant *applicant,
                        struct bpsr_fault *fault) {
    struct bpsr_applicant *first = applicant;
    applicant->ranks_here = 0;
    BPSR_LIST_EACH (node, &assembly->workers) {
        struct bpsr_applicant *other = applicant_of(node);
        if (check_pair(other, applicant, fault) != 0)
            return fault->status;
        if (bpsr_id_equal(other->join.machine, applicant->join.machine))
            first = other->first_on_machine;
    }
    applicant->first_on_machine = first;
    bpsr_list_append(&assembly->workers, &applicant->node);
    assembly->worker_total++;
    assembly->machine_total += first == applicant;
    assembly->full_machine_total += (int32_t)++first->ranks_here == first->join.local_size;
    return assembly->size.value == BPSR_UNSET ? check_machines(assembly, applicant, fault) : 0;
}

int bpsr_assembly_check_terms(struct bpsr_assembly *assembly,
                              const struct bpsr_applicant *applicant, struct bpsr_fault *fault) {
    const struct bpsr_join *join = &applicant->join;
    if (agree(&assembly->partition_bytes, join->partition_bytes, "BYTEPS_PARTITION_BYTES",
              applicant, fault) != 0 ||
        agree(&assembly->rdma, join->rdma, "DMLC_ENABLE_RDMA", applicant, fault) != 0)
        return fault->status;
    return agree(&assembly->asynchronous, join->asynchronous, "BYTEPS_ENABLE_ASYNC", applicant,
                 fault);
}

void bpsr_assembly_remove_server(struct bpsr_assembly *assembly, struct bpsr_applicant *server) {
    bpsr_list_remove(&server->node);
    assembly->server_total--;
}

int bpsr_assembly_admit(struct bpsr_assembly *assembly, struct bpsr_applicant *applicant,
                        struct bpsr_fault *fault) {
    const struct bpsr_join *join = &applicant->join;
    if (agree(&assembly->size, join->size, "the number of ranks", applicant, fault) != 0 ||
        agree(&assembly->machine_count, join->machine_count, "DMLC_NUM_WORKER", applicant, fault) !=
            0 ||
        agree(&assembly->server_count, join->server_count, "DMLC_NUM_SERVER", applicant, fault) !=
            0 ||
        bpsr_assembly_check_terms(assembly, applicant, fault) != 0)
        return fault->status;
    if (assembly->size.value != BPSR_UNSET && assembly->size.value < assembly->machine_count.value)
        return bpsr_fail(
            fault, BPSR_ERR_CONFIG,
            "the number of ranks is %d (%s), but DMLC_NUM_WORKER is %d (%s); unset the "
            "variables that describe another job",
            assembly->size.value, assembly->size.origin, assembly->machine_count.value,
            assembly->machine_count.origin);
    if (join->role == BPSR_ROLE_WORKER && assembly->default_share == BPSR_UNSET)
        assembly->default_share = join->share;
    if (join->role == BPSR_ROLE_WORKER)
        return admit_worker(assembly, applicant, fault);
    if (assembly->server_total == BPSR_MAX_SERVERS)
        return bpsr_fail(fault, BPSR_ERR_CONFIG, "a job has at most %d servers", BPSR_MAX_SERVERS);
    bpsr_list_append(&assembly->servers, &applicant->node);
    assembly->server_total++;
    return 0;
}

/* ---- Who is missing ---- */

bool bpsr_assembly_has_all_workers(const struct bpsr_assembly *assembly) {
    if (assembly->size.value != BPSR_UNSET)
        return (int32_t)assembly->worker_total >= assembly->size.value;
    return (int32_t)assembly->full_machine_total == assembly->machine_count.value;
}

static bool has_all_servers(const struct bpsr_assembly *assembly) {
    return (int32_t)assembly->server_total >= assembly->server_count.value;
}

bool bpsr_assembly_is_complete(const struct bpsr_assembly *assembly) {
    return bpsr_assembly_has_all_workers(assembly) && has_all_servers(assembly);
}

static bool lacks_rank(const void *context, uint32_t rank) {
    const struct bpsr_assembly *assembly = context;
    BPSR_LIST_EACH (node, &assembly->workers) {
        if (applicant_of(node)->join.rank == (int32_t)rank)
            return false;
    }
    return true;
}

static bool lacks_machine(const void *context, uint32_t id) {
    const struct bpsr_assembly *assembly = context;
    BPSR_LIST_EACH (node, &assembly->workers) {
        const struct bpsr_applicant *first = applicant_of(node)->first_on_machine;
        if (first->join.machine_id == (int32_t)id)
            return (int32_t)first->ranks_here != first->join.local_size;
    }
    return true;
}

static void describe_missing_workers(const struct bpsr_assembly *assembly, char *out,
                                     size_t capacity) {
    int32_t machines = assembly->machine_count.value;
    if (assembly->worker_total == 0) {
        bpsr_text_append(out, capacity, "all the workers");
    } else if (assembly->size.value != BPSR_UNSET) {
        bpsr_text_append_set(out, capacity, "rank", assembly->size.value, lacks_rank, assembly);
    } else if (applicant_of(assembly->workers.next)->join.machine_id != BPSR_UNSET &&
               applicant_of(assembly->workers.next)->join.rank == BPSR_UNSET) {
        bpsr_text_append_set(out, capacity, "worker", machines, lacks_machine, assembly);
        bpsr_text_append(out, capacity, " (by DMLC_WORKER_ID)");
    } else {
        bpsr_text_append(out, capacity, "%u of %d worker machines",
                         machines - assembly->full_machine_total, machines);
    }
}

void bpsr_assembly_describe_missing_with(const struct bpsr_assembly *assembly, uint32_t servers,
                                         char *out, size_t capacity) {
    int32_t wanted = assembly->server_count.value;
    out[0] = '\0';
    if (!bpsr_assembly_has_all_workers(assembly))
        describe_missing_workers(assembly, out, capacity);
    if ((int32_t)servers < wanted)
        bpsr_text_append(out, capacity, "%s%u of %d server%s (start bpsr-server)",
                         out[0] != '\0' ? " and " : "", wanted - servers, wanted,
                         bpsr_plural(wanted));
}

void bpsr_assembly_describe_missing(const struct bpsr_assembly *assembly, char *out,
                                    size_t capacity) {
    bpsr_assembly_describe_missing_with(assembly, assembly->server_total, out, capacity);
}

/* ---- Seating ---- */

static int by_place(const void *a, const void *b) {
    const struct bpsr_applicant *first = *(struct bpsr_applicant *const *)a;
    const struct bpsr_applicant *second = *(struct bpsr_applicant *const *)b;
    if (first->join.rank != second->join.rank)
        return first->join.rank - second->join.rank;
    if (first->first_on_machine != second->first_on_machine)
        return first->first_on_machine->join.machine_id - second->first_on_machine->join.machine_id;
    return first->join.local_rank - second->join.local_rank;
}

/* Machines that came without an id take the free ones, in order of arrival. */
static void assign_machine_ids(struct bpsr_assembly *assembly) {
    uint32_t id = 0;
    BPSR_LIST_EACH (node, &assembly->workers) {
        struct bpsr_applicant *applicant = applicant_of(node);
        if (applicant != applicant->first_on_machine || applicant->join.machine_id != BPSR_UNSET)
            continue;
        while (!lacks_machine(assembly, id))
            id++;
        applicant->join.machine_id = (int32_t)id++;
    }
}

int bpsr_assembly_seat(struct bpsr_assembly *assembly, struct bpsr_applicant **seats,
                       uint32_t *machine_of, struct bpsr_fault *fault) {
    uint32_t count = 0, machines = 0;
    if (assembly->size.value == BPSR_UNSET)
        assign_machine_ids(assembly);
    BPSR_LIST_EACH (node, &assembly->workers) {
        seats[count++] = applicant_of(node);
    }
    qsort(seats, count, sizeof(struct bpsr_applicant *), by_place);
    for (uint32_t rank = 0; rank < count; rank++) {
        struct bpsr_applicant *worker = seats[rank], *first = worker->first_on_machine;
        if (worker->join.rank >= (int32_t)count)
            return bpsr_fail(fault, BPSR_ERR_CONFIG,
                             "a worker (%s) claims rank %d in a job of %u; ranks count from 0",
                             worker->origin, worker->join.rank, count);
        if (first->ranks_seated == 0)
            first->machine = machines++;
        machine_of[rank] = first->machine;
        worker->number = rank;
        worker->local_size = first->ranks_here;
        worker->local_rank = first->ranks_seated++;
        /* A launcher's local rank picks the device, so it stands if it describes this machine. */
        if (worker->join.local_size == (int32_t)first->ranks_here && worker->join.local_rank >= 0)
            worker->local_rank = worker->join.local_rank;
    }
    BPSR_LIST_EACH (node, &assembly->servers) {
        applicant_of(node)->number = count;
        seats[count++] = applicant_of(node);
    }
    return 0;
}
