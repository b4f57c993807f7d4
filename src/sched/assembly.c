#include "sched/assembly.h"

#include <stdlib.h>

static struct bpsr_applicant *applicant_of(const struct bpsr_list *node) {
    return BPSR_CONTAINER(node, struct bpsr_applicant, node);
}

void bpsr_assembly_init(struct bpsr_assembly *assembly, const struct bpsr_application *own) {
    *assembly =
        (struct bpsr_assembly){.terms = {.size = {.value = BPSR_UNSET},
                                         .machine_count = {own->machine_count, "the scheduler"},
                                         .server_count = {own->server_count, "the scheduler"},
                                         .partition_bytes = {own->partition_bytes, "the scheduler"},
                                         .rdma = {.value = BPSR_UNSET},
                                         .asynchronous = {own->asynchronous, "the scheduler"}},
                               .default_share = own->share};
    bpsr_list_init(&assembly->workers);
    bpsr_map_init(&assembly->claims);
}

void bpsr_assembly_clear(struct bpsr_assembly *assembly) {
    assembly->terms.size.value = BPSR_UNSET;
    assembly->worker_total = assembly->machine_total = assembly->full_machine_total = 0;
    bpsr_list_init(&assembly->workers);
    bpsr_map_destroy(&assembly->claims, NULL);
}

/* ---- Terms ---- */

static int disagree(const char *what, int32_t first, const char *first_origin, int32_t second,
                    const char *second_origin, struct bpsr_fault *fault) {
    return bpsr_fail(fault, BPSR_ERR_CONFIG,
                     "%s is %d on one node (%s) but %d on another (%s); set it alike everywhere",
                     what, first, first_origin, second, second_origin);
}

int bpsr_terms_agree(struct bpsr_terms *terms, const struct bpsr_application *application,
                     const char *origin, struct bpsr_fault *fault) {
    struct bpsr_terms next = *terms;
    const struct {
        struct bpsr_agreed *agreed;
        int32_t value;
        const char *what;
    } stated[] = {
        {&next.size, application->size, "the number of ranks"},
        {&next.machine_count, application->machine_count, "DMLC_NUM_WORKER"},
        {&next.server_count, application->server_count, "DMLC_NUM_SERVER"},
        {&next.partition_bytes, application->partition_bytes, "BYTEPS_PARTITION_BYTES"},
        {&next.rdma, application->rdma, "DMLC_ENABLE_RDMA"},
        {&next.asynchronous, application->asynchronous, "BYTEPS_ENABLE_ASYNC"},
    };
    for (size_t i = 0; i < BPSR_COUNT(stated); i++) {
        struct bpsr_agreed *agreed = stated[i].agreed;
        if (stated[i].value == BPSR_UNSET || stated[i].value == agreed->value)
            continue;
        if (agreed->value != BPSR_UNSET)
            return disagree(stated[i].what, agreed->value, agreed->origin, stated[i].value, origin,
                            fault);
        agreed->value = stated[i].value;
        bpsr_text_copy(agreed->origin, sizeof agreed->origin, origin);
    }
    if (next.size.value != BPSR_UNSET && next.size.value < next.machine_count.value)
        return bpsr_fail(
            fault, BPSR_ERR_CONFIG,
            "the number of ranks is %d (%s), but DMLC_NUM_WORKER is %d (%s); unset the "
            "variables that describe another job",
            next.size.value, next.size.origin, next.machine_count.value, next.machine_count.origin);
    *terms = next;
    return 0;
}

/* ---- Admitting ---- */

/* Returns the first worker that claimed id, which may be this one. */
static struct bpsr_applicant *claim(struct bpsr_assembly *assembly, struct bpsr_applicant *worker,
                                    struct bpsr_claim *own, struct bpsr_id id) {
    struct bpsr_map_node *earlier = bpsr_map_find(&assembly->claims, id);
    if (earlier != NULL)
        return BPSR_CONTAINER(earlier, struct bpsr_claim, node)->owner;
    *own = (struct bpsr_claim){{.id = id}, worker};
    bpsr_map_insert(&assembly->claims, &own->node);
    return worker;
}

static int check_rank(struct bpsr_assembly *assembly, struct bpsr_applicant *new,
                      struct bpsr_fault *fault) {
    const struct bpsr_applicant *old = applicant_of(assembly->workers.next);
    bool has_rank = new->application.rank != BPSR_UNSET;
    if (has_rank != (old->application.rank != BPSR_UNSET))
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "one worker (%s) was given a rank and another (%s) wasn't; start all "
                         "workers the same way",
                         (has_rank ? new : old)->origin, (has_rank ? old : new)->origin);
    old = claim(assembly, new, &new->rank_claim,
                bpsr_id_with_number(bpsr_id_of_text("rank"), (uint32_t) new->application.rank));
    if (has_rank && old != new)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "two workers (%s, and %s) both claim rank %d; give each its own",
                         old->origin, new->origin, new->application.rank);
    return 0;
}

static int check_local_rank(struct bpsr_assembly *assembly, struct bpsr_applicant *new,
                            struct bpsr_fault *fault) {
    const struct bpsr_application *application = &new->application;
    const struct bpsr_applicant *first = new->first_on_machine;
    const struct bpsr_applicant *old =
        claim(assembly, new, &new->local_rank_claim,
              bpsr_id_with_number(bpsr_id_with_text(application->machine, "local rank"),
                                  (uint32_t)application->local_rank));
    if (old != new && application->machine_id != BPSR_UNSET)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "two workers (%s, and %s) both claim DMLC_WORKER_ID %d with local rank "
                         "%d; give each machine its own DMLC_WORKER_ID",
                         old->origin, new->origin, application->machine_id,
                         application->local_rank);
    if (old != new)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "two workers on one machine (%s, and %s) both claim BYTEPS_LOCAL_RANK %d; "
                         "give each its own, or tell them apart with DMLC_WORKER_ID",
                         old->origin, new->origin, application->local_rank);
    if (application->local_size != first->application.local_size &&
        application->local_size != BPSR_UNSET && first->application.local_size != BPSR_UNSET)
        return disagree("one machine's BYTEPS_LOCAL_SIZE", first->application.local_size,
                        first->origin, application->local_size, new->origin, fault);
    return 0;
}

/* Without a size from a launcher, the job is DMLC_NUM_WORKER machines of so many ranks each. */
static int check_machines(const struct bpsr_assembly *assembly, const struct bpsr_applicant *worker,
                          struct bpsr_fault *fault) {
    const struct bpsr_agreed *count = &assembly->terms.machine_count;
    if (count->value == BPSR_UNSET)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "no node says how large the job is; set DMLC_NUM_WORKER, or give "
                         "bpsr-sched --workers");
    if (worker->application.machine_id >= count->value && worker->application.rank == BPSR_UNSET)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "a worker (%s) has DMLC_WORKER_ID %d, but DMLC_NUM_WORKER is %d (%s) and "
                         "ids count from 0",
                         worker->origin, worker->application.machine_id, count->value,
                         count->origin);
    if (assembly->machine_total > (uint32_t)count->value || assembly->worker_total > BPSR_MAX_RANKS)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "a worker (%s) is one too many: DMLC_NUM_WORKER is %d (%s), and a job has "
                         "at most %d ranks",
                         worker->origin, count->value, count->origin, BPSR_MAX_RANKS);
    return 0;
}

int bpsr_assembly_admit(struct bpsr_assembly *assembly, struct bpsr_applicant *worker,
                        struct bpsr_fault *fault) {
    if (bpsr_terms_agree(&assembly->terms, &worker->application, worker->origin, fault) != 0)
        return fault->status;
    if (assembly->default_share == BPSR_UNSET)
        assembly->default_share = worker->application.share;
    struct bpsr_applicant *first =
        claim(assembly, worker, &worker->machine_claim, worker->application.machine);
    worker->first_on_machine = first;
    bpsr_list_append(&assembly->workers, &worker->node);
    assembly->worker_total++;
    assembly->machine_total += first == worker;
    assembly->full_machine_total += (int32_t)++first->ranks_here == first->application.local_size;
    if (check_rank(assembly, worker, fault) != 0 ||
        (worker->application.size == BPSR_UNSET && check_local_rank(assembly, worker, fault) != 0))
        return fault->status;
    const struct bpsr_agreed *size = &assembly->terms.size;
    if (size->value == BPSR_UNSET)
        return check_machines(assembly, worker, fault);
    if (assembly->worker_total > (uint32_t)size->value)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "a worker (%s) is one too many: the number of ranks is %d (%s)",
                         worker->origin, size->value, size->origin);
    return 0;
}

/* ---- Who is missing ---- */

bool bpsr_assembly_is_complete(const struct bpsr_assembly *assembly) {
    if (assembly->terms.size.value != BPSR_UNSET)
        return (int32_t)assembly->worker_total >= assembly->terms.size.value;
    return (int32_t)assembly->full_machine_total == assembly->terms.machine_count.value;
}

/* The ranks that have come, or else the ids of the machines that have all theirs. */
static void find_present(const struct bpsr_assembly *assembly, struct bpsr_rank_set *present) {
    *present = (struct bpsr_rank_set){0};
    BPSR_LIST_EACH (node, &assembly->workers) {
        const struct bpsr_applicant *worker = applicant_of(node);
        int32_t number = worker->application.rank;
        if (assembly->terms.size.value == BPSR_UNSET)
            number = (int32_t)worker->ranks_here == worker->application.local_size
                         ? worker->application.machine_id
                         : BPSR_UNSET;
        if (number != BPSR_UNSET)
            bpsr_rank_set_add(present, (uint32_t)number);
    }
}

static bool is_absent(const void *present, uint32_t number) {
    return !bpsr_rank_set_has(present, number);
}

void bpsr_assembly_append_missing(const struct bpsr_assembly *assembly, char *out,
                                  size_t capacity) {
    int32_t size = assembly->terms.size.value, machines = assembly->terms.machine_count.value;
    struct bpsr_rank_set present;
    if (bpsr_assembly_is_complete(assembly))
        return;
    find_present(assembly, &present);
    if (assembly->worker_total == 0) {
        bpsr_text_append(out, capacity, "all the workers");
    } else if (size != BPSR_UNSET) {
        bpsr_text_append_set(out, capacity, "rank", size, is_absent, &present);
    } else if (applicant_of(assembly->workers.next)->application.machine_id != BPSR_UNSET &&
               applicant_of(assembly->workers.next)->application.rank == BPSR_UNSET) {
        bpsr_text_append_set(out, capacity, "worker", machines, is_absent, &present);
        bpsr_text_append(out, capacity, " (by DMLC_WORKER_ID)");
    } else {
        bpsr_text_append(out, capacity, "%u of %d worker machines",
                         machines - assembly->full_machine_total, machines);
    }
}

/* ---- Seating ---- */

static int by_place(const void *a, const void *b) {
    const struct bpsr_applicant *first = *(struct bpsr_applicant *const *)a;
    const struct bpsr_applicant *second = *(struct bpsr_applicant *const *)b;
    if (first->application.rank != second->application.rank)
        return first->application.rank - second->application.rank;
    if (first->first_on_machine != second->first_on_machine)
        return first->first_on_machine->application.machine_id -
               second->first_on_machine->application.machine_id;
    return first->application.local_rank - second->application.local_rank;
}

int bpsr_assembly_seat(struct bpsr_assembly *assembly, struct bpsr_applicant **ranks,
                       uint32_t *machine_of, struct bpsr_fault *fault) {
    uint32_t count = 0, machines = 0, free_id = 0;
    struct bpsr_rank_set taken;
    find_present(assembly, &taken);
    BPSR_LIST_EACH (node, &assembly->workers) {
        struct bpsr_applicant *worker = ranks[count++] = applicant_of(node);
        if (assembly->terms.size.value != BPSR_UNSET || worker != worker->first_on_machine ||
            worker->application.machine_id != BPSR_UNSET)
            continue;
        /* Machines that came without an id take the free ones, in order of arrival. */
        while (bpsr_rank_set_has(&taken, free_id))
            free_id++;
        worker->application.machine_id = (int32_t)free_id++;
    }
    qsort(ranks, count, sizeof(struct bpsr_applicant *), by_place);
    for (uint32_t rank = 0; rank < count; rank++) {
        struct bpsr_applicant *worker = ranks[rank], *first = worker->first_on_machine;
        if (worker->application.rank >= (int32_t)count)
            return bpsr_fail(fault, BPSR_ERR_CONFIG,
                             "a worker (%s) claims rank %d in a job of %u; ranks count from 0",
                             worker->origin, worker->application.rank, count);
        if (first->ranks_seated == 0)
            first->machine = machines++;
        machine_of[rank] = first->machine;
        worker->local_size = first->ranks_here;
        worker->local_rank = first->ranks_seated++;
        /* A launcher's local rank picks the device, so it stands if it describes this machine. */
        if (worker->application.local_size == (int32_t)first->ranks_here &&
            worker->application.local_rank >= 0)
            worker->local_rank = worker->application.local_rank;
    }
    return 0;
}
