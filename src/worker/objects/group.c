#include "worker/objects/group.h"

#include <stdlib.h>

bpsr_group *bpsr_group_retain(bpsr_group *group) {
    if (group != NULL)
        atomic_fetch_add_explicit(&group->references, 1, memory_order_relaxed);
    return group;
}

void bpsr_group_destroy(bpsr_group *group) {
    if (group == NULL || atomic_fetch_sub(&group->references, 1) > 1)
        return;
    free(group->locale);
    free(group->table);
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

static int check_ranks(const struct bpsr_context *context, const int *ranks, int count,
                       struct bpsr_fault *fault) {
    bool seen[BPSR_MAX_RANKS] = {false};
    if (ranks == NULL || count < 1)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "a group needs at least one rank");
    for (int i = 0; i < count; i++) {
        if (ranks[i] < 0 || (uint32_t)ranks[i] >= context->roster.size || seen[ranks[i]])
            return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                             "a group lists rank %d, but it may list each of 0 to %u once",
                             ranks[i], context->roster.size - 1);
        seen[ranks[i]] = true;
    }
    if (!seen[context->roster.node])
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "rank %u is not in the group; only its members make it",
                         context->roster.node);
    return 0;
}

int bpsr_group_new(const struct bpsr_context *context, const int *ranks, int count,
                   const char *name, bpsr_group **group, struct bpsr_fault *fault) {
    if (check_ranks(context, ranks, count, fault) != 0)
        return fault->status;
    bpsr_group *fresh = malloc(sizeof *fresh + sizeof(uint16_t) * count);
    if (fresh == NULL)
        return bpsr_fail(fault, BPSR_ERR_RESOURCE, "out of memory for a group");
    *fresh = (struct bpsr_group){.references = 1,
                                 .job = context->roster.job,
                                 .id = bpsr_id_of_text(name != NULL ? name : ""),
                                 .size = count};
    bpsr_list_init(&fresh->accounts);
    bpsr_list_init(&fresh->in_ledger);
    for (int i = 0; i < count; i++) {
        fresh->ranks[i] = (uint16_t)ranks[i];
        fresh->id = bpsr_id_with_number(fresh->id, ranks[i]);
    }
    fresh->rank = bpsr_group_rank_of(fresh, context->roster.node);
    fresh->locale =
        bpsr_locale_new(&context->local_ranks, &context->roster, fresh->ranks, count, NULL);
    if (fresh->locale == NULL) {
        free(fresh);
        return bpsr_fail(fault, BPSR_ERR_RESOURCE, "out of memory for a group");
    }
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
