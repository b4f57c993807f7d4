/* A core's part in a change of epoch. Each fence takes effect once every rank has sent it, and so
 * after all that any of them sent before. */
#include "server/slot.h"

#include "server/slots.h"

/* A home that lacks a rank now always will, so none of its operation's sums has been made. */
static void bounce_homes(struct bpsr_slots *slots) {
    BPSR_LIST_EACH (node, &slots->all) {
        struct bpsr_slot *slot = BPSR_CONTAINER(node, struct bpsr_slot, all);
        if (!slot->is_home || slot->absent == 0)
            continue;
        bpsr_slot_tell_present(slot, BPSR_FRAME_BOUNCE);
        bpsr_timer_stop(slots->core, &slot->patience);
        /* A join stands, for the operations that finish without its rank. */
        if (!(slot->terms.flags & BPSR_OPEN_JOINS))
            bpsr_slot_unlist(slot);
    }
}

static void hand_over(struct bpsr_slots *slots) {
    BPSR_LIST_EACH (node, &slots->all) {
        bpsr_slot_unlist(BPSR_CONTAINER(node, struct bpsr_slot, all));
    }
    slots->hand_overs++;
    BPSR_LIST_EACH (node, &slots->store.all) {
        struct bpsr_entry *entry = BPSR_CONTAINER(node, struct bpsr_entry, all);
        bpsr_link_send(slots->clients[entry->by_id.id.low % slots->ranks_at_fence].link,
                       &(struct bpsr_frame){.kind = BPSR_FRAME_KEEP,
                                            .length = sizeof entry->header + entry->bytes},
                       &entry->header);
        slots->core->counters.handed_over_bytes += entry->bytes;
        bpsr_store_remove(&slots->store, entry);
    }
}

int bpsr_slots_fence(struct bpsr_slots *slots, uint32_t rank, uint32_t fence) {
    if (fence < BPSR_FENCE_STOP || fence > BPSR_FENCE_RESUME || slots->clients[rank].is_at_fence ||
        (slots->ranks_at_fence > 0 && fence != slots->fence))
        return BPSR_ERR_PROTOCOL;
    slots->clients[rank].is_at_fence = true;
    slots->fence = fence;
    if (++slots->ranks_at_fence < slots->ranks->size)
        return 0;
    for (rank = 0; rank < slots->ranks->size; rank++) {
        if (slots->clients[rank].link == NULL)
            return 0; /* Its loss fails the job. */
    }
    if (fence == BPSR_FENCE_STOP)
        bounce_homes(slots);
    else if (fence == BPSR_FENCE_HAND_OVER)
        hand_over(slots);
    slots->ranks_at_fence = 0;
    for (rank = 0; rank < slots->ranks->size; rank++) {
        struct bpsr_client *client = &slots->clients[rank];
        client->is_at_fence = false;
        bpsr_link_send(client->link,
                       &(struct bpsr_frame){.kind = BPSR_FRAME_FENCED, .index = fence}, NULL);
    }
    return 0;
}

int bpsr_slots_keep(struct bpsr_slots *slots, const void *body, uint32_t length) {
    struct bpsr_kept header;
    if (length <= sizeof header)
        return BPSR_ERR_PROTOCOL;
    memcpy(&header, body, sizeof header);
    /* A name that has changed its size has left older records on other servers. */
    const struct bpsr_entry *rival = bpsr_store_find(&slots->store, &header.anchor);
    if (rival != NULL && rival->header.anchor.era > header.anchor.era)
        return 0;
    struct bpsr_entry *entry =
        bpsr_store_need(&slots->store, &header.anchor, length - sizeof header);
    if (entry == NULL)
        return BPSR_ERR_RESOURCE;
    entry->header = header;
    memcpy(entry->data, (const uint8_t *)body + sizeof header, entry->bytes);
    return 0;
}
