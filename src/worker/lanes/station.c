#include "worker/lanes/station.h"

/* Long enough for a burst of submissions to share one frame train, and for a small one to be
 * pushed instead; short against the time that a window takes to drain. */
#define ANNOUNCEMENT_DELAY_NS BPSR_MILLISECOND
#define WARNING_SPACING_NS (10 * BPSR_SECOND)

static struct bpsr_lane *lane_after(const struct bpsr_station *station, struct bpsr_lane *lane) {
    return station->lanes_end - lane > station->lane_stride ? lane + station->lane_stride : NULL;
}

static void announce(struct bpsr_timer *timer) {
    struct bpsr_station *station = BPSR_CONTAINER(timer, struct bpsr_station, announcement);
    for (struct bpsr_lane *lane = station->first_lane; lane != NULL;
         lane = lane_after(station, lane))
        bpsr_lane_announce(lane);
}

void bpsr_station_announce_soon(struct bpsr_station *station) {
    if (!bpsr_timer_running(&station->announcement))
        bpsr_timer_start(station->core, &station->announcement, ANNOUNCEMENT_DELAY_NS, announce);
}

void bpsr_station_recall(struct bpsr_station *station, const struct bpsr_op *op, bool with_homes) {
    for (struct bpsr_lane *lane = station->first_lane; lane != NULL;
         lane = lane_after(station, lane))
        bpsr_lane_recall(lane, op, with_homes);
}

/* A rank that is late for one gradient is late for hundreds, and the first says it all. */
void bpsr_station_warn(struct bpsr_station *station, const struct bpsr_op *op, const char *text) {
    if (station->core->now_ns < station->next_warning_ns)
        return;
    station->next_warning_ns = station->core->now_ns + WARNING_SPACING_NS;
    bpsr_log(station->log, BPSR_LOG_WARNING, "%s is still waiting: %s", bpsr_op_label(op).text,
             text);
}

struct offer {
    struct bpsr_mail mail;
    struct bpsr_station *station;
    struct bpsr_id address;
    uint32_t source;
};

static void deliver_offer(struct bpsr_mail *mail) {
    struct offer *offer = BPSR_CONTAINER(mail, struct offer, mail);
    offer->station->offered(offer->station->owner, offer->address, offer->source);
    free(offer);
}

bool bpsr_station_pass_offer(struct bpsr_station *station, struct bpsr_id address,
                             uint32_t source) {
    struct offer *offer = malloc(sizeof *offer);
    if (offer == NULL)
        return false;
    *offer = (struct offer){.station = station, .address = address, .source = source};
    bpsr_mail_send(station->core, bpsr_first_core(station->core), &offer->mail, deliver_offer);
    return true;
}

static void deliver_slowed(struct bpsr_mail *mail) {
    struct bpsr_station *station = BPSR_CONTAINER(mail, struct bpsr_station, slowed_report);
    station->slowed(station);
}

void bpsr_station_note_slowed(struct bpsr_station *station) {
    if (!station->said_slowed)
        bpsr_mail_send(station->core, bpsr_first_core(station->core), &station->slowed_report,
                       deliver_slowed);
    station->said_slowed = true;
}

/* ---- Fences, and the records that are handed over between them ---- */

void bpsr_handed_free_all(struct bpsr_list *records) {
    for (struct bpsr_list *node; (node = bpsr_list_pop(records)) != NULL;)
        free(BPSR_CONTAINER(node, struct bpsr_handed, node));
}

static void pass_records_on(struct bpsr_lane *lane) {
    for (struct bpsr_list *node; (node = bpsr_list_pop(&lane->records)) != NULL;) {
        struct bpsr_handed *record = BPSR_CONTAINER(node, struct bpsr_handed, node);
        bpsr_link_send(&lane->link,
                       &(struct bpsr_frame){.kind = BPSR_FRAME_KEEP, .length = record->length},
                       record->body);
        free(record);
    }
}

static void take_record(struct bpsr_station *station, struct bpsr_lane *lane,
                        const struct bpsr_frame *frame, const void *body) {
    struct bpsr_anchor anchor = {0};
    if (frame->length > sizeof(struct bpsr_kept))
        memcpy(&anchor, body, sizeof anchor);
    if (station->fence != BPSR_FENCE_HAND_OVER || anchor.record >= anchor.record_count ||
        anchor.record_bytes == 0 || anchor.tensor_record_bytes == 0) {
        bpsr_link_reject(&lane->link, frame);
        return;
    }
    struct bpsr_handed *record = malloc(sizeof *record + frame->length);
    if (record == NULL) {
        bpsr_link_break(&lane->link, &bpsr_no_memory);
        return;
    }
    record->length = frame->length;
    memcpy(record->body, body, frame->length);
    bpsr_list_append(&station->records, &record->node);
}

static void deliver_fenced(struct bpsr_mail *mail) {
    struct bpsr_station *station = BPSR_CONTAINER(mail, struct bpsr_station, fence_mail);
    station->fenced(station);
}

void bpsr_station_act_on(struct bpsr_station *station, struct bpsr_lane *lane,
                         const struct bpsr_frame *frame, const void *body) {
    if (!lane->is_at_fence ||
        (frame->kind == BPSR_FRAME_FENCED && frame->index != station->fence)) {
        bpsr_link_reject(&lane->link, frame);
    } else if (frame->kind == BPSR_FRAME_KEEP) {
        take_record(station, lane, frame, body);
    } else {
        lane->is_at_fence = false;
        if (--station->lanes_at_fence == 0)
            bpsr_mail_send(station->core, bpsr_first_core(station->core), &station->fence_mail,
                           deliver_fenced);
    }
}

static void deliver_fence(struct bpsr_mail *mail) {
    struct bpsr_station *station = BPSR_CONTAINER(mail, struct bpsr_station, fence_mail);
    station->fence = station->next_fence;
    for (struct bpsr_lane *lane = station->first_lane; lane != NULL;
         lane = lane_after(station, lane)) {
        bpsr_lane_announce(lane);
        bpsr_link_send(&lane->link,
                       &(struct bpsr_frame){.kind = BPSR_FRAME_FENCE, .index = station->fence},
                       NULL);
        lane->is_at_fence = true;
        station->lanes_at_fence++;
    }
}

void bpsr_station_fence(struct bpsr_station *station, enum bpsr_fence fence) {
    station->next_fence = fence;
    bpsr_mail_send(bpsr_first_core(station->core), station->core, &station->fence_mail,
                   deliver_fence);
}

/* ---- Closing ---- */

static void deliver_fault(struct bpsr_mail *mail) {
    struct bpsr_station *station = BPSR_CONTAINER(mail, struct bpsr_station, fault_report);
    station->failed(station);
}

static void deliver_closed(struct bpsr_mail *mail) {
    struct bpsr_station *station = BPSR_CONTAINER(mail, struct bpsr_station, closed_report);
    station->closed(station);
}

static void empty_if_closed(struct bpsr_station *station) {
    if (!station->closing || station->lanes_linked > 0 || station->emptied)
        return;
    station->emptied = true;
    bpsr_timer_stop(station->core, &station->announcement);
    for (struct bpsr_lane *lane = station->first_lane; lane != NULL;
         lane = lane_after(station, lane))
        bpsr_lane_empty(lane);
    bpsr_mail_send(station->core, bpsr_first_core(station->core), &station->closed_report,
                   deliver_closed);
}

void bpsr_station_lane_closed(struct bpsr_station *station, const struct bpsr_lane *lane) {
    station->lanes_linked--;
    if (!station->closing && !lane->departed && station->fault.status == 0) {
        station->suspect = lane->node;
        station->fault = lane->link.fault;
        bpsr_mail_send(station->core, bpsr_first_core(station->core), &station->fault_report,
                       deliver_fault);
    }
    empty_if_closed(station);
}

static void close_lanes(struct bpsr_station *station, bool goodbye) {
    station->closing = true;
    for (struct bpsr_lane *lane = station->first_lane; lane != NULL;
         lane = lane_after(station, lane))
        bpsr_lane_close(lane, goodbye);
    empty_if_closed(station);
}

/* ---- Mail from core 0 ---- */

static void deliver_start(struct bpsr_mail *mail) {
    struct bpsr_station *station = BPSR_CONTAINER(mail, struct bpsr_station, start);
    for (struct bpsr_lane *lane = station->first_lane; lane != NULL;
         lane = lane_after(station, lane)) {
        bpsr_lane_open(lane);
        pass_records_on(lane);
        station->lanes_linked++;
    }
}

static void deliver_leave(struct bpsr_mail *mail) {
    close_lanes(BPSR_CONTAINER(mail, struct bpsr_station, leave), true);
}

static void deliver_drop(struct bpsr_mail *mail) {
    close_lanes(BPSR_CONTAINER(mail, struct bpsr_station, drop), false);
}

void bpsr_station_start(struct bpsr_station *station) {
    bpsr_mail_send(bpsr_first_core(station->core), station->core, &station->start, deliver_start);
}

void bpsr_station_leave(struct bpsr_station *station) {
    bpsr_mail_send(bpsr_first_core(station->core), station->core, &station->leave, deliver_leave);
}

void bpsr_station_drop(struct bpsr_station *station) {
    bpsr_mail_send(bpsr_first_core(station->core), station->core, &station->drop, deliver_drop);
}
