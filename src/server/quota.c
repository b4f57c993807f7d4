/* How a core's tenants share its memory. Any may use what the others leave, up to BPSR_JOB_MEMORY.
 * Weights and residuals keep what they have been given. Of the rest, which holds tensors on their
 * way, each is sure of an equal part: when there isn't enough, the largest has to go. */
#include "server/shard.h"

/* One that has passed its limit is about to go, and must not take the others with it. */
static bool stays(const struct bpsr_shard *shard) {
    return shard->fault.status == 0 && shard->state != BPSR_SHARD_STOPPING &&
           bpsr_slots_free_bytes(&shard->slots) >= 0;
}

static void set_limit(struct bpsr_shard *shard, int64_t memory_bytes, int64_t others_bytes,
                      bool is_quota) {
    shard->slots.memory_bytes = memory_bytes;
    shard->slots.limit_bytes = memory_bytes / *shard->lane_count;
    shard->slots.others_bytes = others_bytes;
    shard->slots.is_quota = is_quota;
}

void bpsr_shard_apportion_memory(struct bpsr_shard *shard) {
    int64_t memory_bytes = shard->settings->server_memory_bytes;
    int64_t quota_bytes = shard->settings->job_memory_bytes, tenants = 1;
    int64_t others_stored = 0, others_in_flight = 0;
    int64_t lanes = *shard->lane_count, limit_bytes = memory_bytes / lanes;
    struct bpsr_shard *largest = shard;
    if (shard->tenants == NULL) {
        set_limit(shard, memory_bytes, 0, false);
        return;
    }
    if (bpsr_list_empty(&shard->among_tenants))
        bpsr_list_append(shard->tenants, &shard->among_tenants);
    BPSR_LIST_EACH_OF (struct bpsr_shard, among_tenants, other, shard->tenants) {
        if (other == shard || !stays(other))
            continue;
        tenants++;
        others_stored += other->slots.store.used_bytes;
        others_in_flight += other->slots.used_bytes;
        largest = other->slots.used_bytes > largest->slots.used_bytes ? other : largest;
    }
    int64_t rest = bpsr_max(limit_bytes - others_stored - shard->slots.store.used_bytes, 0);
    if (rest > 0 && others_in_flight + shard->slots.used_bytes > rest && largest != shard) {
        set_limit(largest, memory_bytes, limit_bytes - rest / tenants, false);
        bpsr_shard_evict(largest);
        others_in_flight -= largest->slots.used_bytes;
    }
    int64_t others_bytes = others_stored + bpsr_min(others_in_flight, rest - rest / tenants);
    /* A store may not grow into the last eighth, without which no tensor of the others could pass.
     */
    if (tenants > 1 && rest < limit_bytes / 8 &&
        shard->slots.store.used_bytes > shard->granted_bytes)
        others_bytes = limit_bytes;
    else
        shard->granted_bytes = bpsr_max(shard->granted_bytes, shard->slots.store.used_bytes);
    if (quota_bytes != BPSR_UNSET && quota_bytes / lanes < limit_bytes - others_bytes)
        set_limit(shard, quota_bytes, 0, true);
    else
        set_limit(shard, memory_bytes, others_bytes, false);
}
