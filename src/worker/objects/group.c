#include "worker/objects/group.h"

#include "worker/job.h"

bpsr_group *bpsr_group_retain(bpsr_group *group) {
    if (group != NULL)
        atomic_fetch_add_explicit(&group->references, 1, memory_order_relaxed);
    return group;
}

void bpsr_group_destroy(bpsr_group *group) {
    if (group != NULL && atomic_fetch_sub(&group->references, 1) == 1)
        free(group);
}

int32_t bpsr_group_rank_of(const bpsr_group *group, uint32_t job_rank) {
    if (group == NULL)
        return (int32_t)job_rank;
    for (uint32_t i = 0; i < group->size; i++) {
        if (group->ranks[i] == job_rank)
            return (int32_t)i;
    }
    return -1;
}

static int check_ranks(const bpsr_job *job, const int *ranks, int count, struct bpsr_fault *fault) {
    bool seen[BPSR_MAX_RANKS] = {false};
    if (ranks == NULL || count < 1)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "a group needs at least one rank");
    for (int i = 0; i < count; i++) {
        if (ranks[i] < 0 || (uint32_t)ranks[i] >= job->roster.size || seen[ranks[i]])
            return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                             "a group lists rank %d, but it may list each of 0 to %u once",
                             ranks[i], job->roster.size - 1);
        seen[ranks[i]] = true;
    }
    if (!seen[job->roster.node])
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "rank %u is not in the group; only its members make it", job->roster.node);
    return 0;
}

int bpsr_group_create(bpsr_job *job, const int *ranks, int count, const char *name,
                      bpsr_group **group) {
    struct bpsr_fault *fault = bpsr_thread_fault();
    if (group == NULL)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "bpsr_group_create was given NULL");
    *group = NULL;
    int status = bpsr_job_check(job);
    if (status != 0)
        return status;
    if (!bpsr_job_has_started(job))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, BPSR_NOT_ASSEMBLED);
    if (check_ranks(job, ranks, count, fault) != 0)
        return fault->status;
    bpsr_group *fresh = malloc(sizeof *fresh + 2 * sizeof(uint16_t) * count);
    if (fresh == NULL)
        return bpsr_fail(fault, BPSR_ERR_RESOURCE, "out of memory for a group");
    *fresh = (struct bpsr_group){.references = 1,
                                 .job = job->roster.job,
                                 .id = bpsr_id_of_text(name != NULL ? name : ""),
                                 .size = count};
    bpsr_list_init(&fresh->accounts);
    bpsr_list_init(&fresh->in_ledger);
    for (int i = 0; i < count; i++) {
        fresh->ranks[i] = (uint16_t)ranks[i];
        fresh->id = bpsr_id_with_number(fresh->id, ranks[i]);
    }
    fresh->rank = bpsr_group_rank_of(fresh, job->roster.node);
    fresh->locale = bpsr_locale_of_ranks(&job->seating, &job->roster, fresh->ranks, count,
                                         fresh->ranks + count);
    *group = fresh;
    return 0;
}

static int refuse_null(void) {
    return bpsr_fail(bpsr_thread_fault(), BPSR_ERR_ARGUMENT,
                     "the group is NULL; for the whole job, use bpsr_rank and bpsr_size");
}

int bpsr_group_rank(const bpsr_group *group) {
    return group != NULL ? (int)group->rank : refuse_null();
}

int bpsr_group_size(const bpsr_group *group) {
    return group != NULL ? (int)group->size : refuse_null();
}
