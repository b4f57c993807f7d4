#include "worker/lanes/station.h"

/* Long enough for a burst of submissions to share one frame train, and for a small one to be
 * pushed instead; short against the time that a window takes to drain. */
#define ANNOUNCEMENT_DELAY_NS BPSR_MILLISECOND
#define WARNING_SPACING_NS (10 * BPSR_SECOND)

static struct bpsr_station *station_of(struct bpsr_uplinks *set) {
    return BPSR_CONTAINER(set, struct bpsr_station, uplinks);
}

static struct bpsr_partition *find(const struct bpsr_station *station, struct bpsr_id slot) {
    struct bpsr_map_node *node = bpsr_map_find(&station->by_slot, slot);
    return node != NULL ? BPSR_CONTAINER(node, struct bpsr_partition, by_slot) : NULL;
}

static void announce(struct bpsr_timer *timer) {
    struct bpsr_station *station = BPSR_CONTAINER(timer, struct bpsr_station, announcement);
    BPSR_LIST_EACH (node, &station->unopened) {
        bpsr_lane_announce(BPSR_CONTAINER(node, struct bpsr_partition, unopened));
    }
}

void bpsr_station_announce_soon(struct bpsr_station *station) {
    if (!bpsr_list_empty(&station->unopened) && !bpsr_timer_running(&station->announcement))
        bpsr_timer_start(station->uplinks.core, &station->announcement, ANNOUNCEMENT_DELAY_NS,
                         announce);
}

/* A rank that is late for one gradient is late for hundreds, and the first says it all. */
void bpsr_station_warn(struct bpsr_station *station, const struct bpsr_op *op, const char *text) {
    int64_t now_ns = station->uplinks.core->now_ns;
    if (now_ns < station->next_warning_ns)
        return;
    station->next_warning_ns = now_ns + WARNING_SPACING_NS;
    bpsr_log(&station->context->log, BPSR_LOG_WARNING, "%s is still waiting: %s",
             bpsr_op_label(op).text, text);
}

/* ---- Letters ---- */

struct bpsr_letter *bpsr_letter_new(struct bpsr_station *station, uint32_t link,
                                    const struct bpsr_frame *frame, const void *body) {
    struct bpsr_letter *letter = malloc(sizeof *letter + frame->length);
    if (letter == NULL)
        return NULL;
    *letter = (struct bpsr_letter){.station = station, .link = link, .frame = *frame};
    if (body != NULL)
        memcpy(letter->body, body, frame->length);
    return letter;
}

static void fail(struct bpsr_station *station, const struct bpsr_fault *fault) {
    if (station->fault != NULL)
        return;
    station->fault = fault;
    bpsr_mail_send(station->uplinks.core, station->context->core, &station->failure,
                   station->handler->failed);
}

/* Takes over the letter, which may be NULL. */
static void tell_first_core(struct bpsr_station *station, struct bpsr_letter *letter) {
    if (letter != NULL)
        bpsr_mail_send(station->uplinks.core, station->context->core, &letter->mail,
                       station->handler->heard);
    else
        fail(station, &bpsr_no_memory);
}

static void copy_contributions(struct bpsr_station *station, uint32_t sector) {
    struct bpsr_frame frame = {
        .kind = BPSR_FRAME_RECORDS, .length = sizeof(struct bpsr_stock), .index = sector};
    while (frame.index < BPSR_STORE_SECTORS && frame.length < BPSR_HAND_OVER_BYTES)
        frame.length += bpsr_store_copy(&station->contributions, frame.index++, NULL);
    struct bpsr_letter *letter = bpsr_letter_new(station, 0, &frame, NULL);
    for (size_t used = sizeof(struct bpsr_stock); letter != NULL && sector < frame.index; sector++)
        used += bpsr_store_copy(&station->contributions, sector, letter->body + used);
    tell_first_core(station, letter);
}

static void deliver_letter(struct bpsr_mail *mail) {
    struct bpsr_letter *letter = BPSR_CONTAINER(mail, struct bpsr_letter, mail);
    const struct bpsr_frame *frame = &letter->frame;
    struct bpsr_partition *partition = find(letter->station, frame->slot);
    struct bpsr_uplink *uplink = bpsr_uplinks_find(&letter->station->uplinks, letter->link);
    switch (frame->kind) {
    case BPSR_FRAME_CANCEL:
        if (partition != NULL)
            bpsr_lane_cancel(partition, true);
        break;
    case BPSR_FRAME_MOVE:
        if (partition != NULL)
            bpsr_lane_move(partition, frame->value);
        break;
    case BPSR_FRAME_EVACUATE:
        if (partition != NULL)
            bpsr_lane_evacuate(partition);
        break;
    case BPSR_FRAME_RESTORE:
        copy_contributions(letter->station, frame->index);
        break;
    default:
        if (uplink != NULL)
            bpsr_link_send(&uplink->link, frame, letter->body);
    }
    free(letter);
}

static void mail_to(struct bpsr_station *station, struct bpsr_mail *mail,
                    void (*deliver)(struct bpsr_mail *mail)) {
    bpsr_mail_send(station->context->core, station->uplinks.core, mail, deliver);
}

void bpsr_letter_post(struct bpsr_letter *letter) {
    mail_to(letter->station, &letter->mail, deliver_letter);
}

/* ---- Links ---- */

static void *place(struct bpsr_uplink *uplink, const struct bpsr_frame *frame) {
    struct bpsr_partition *partition =
        frame->kind == BPSR_FRAME_ANSWER ? find(station_of(uplink->set), frame->slot) : NULL;
    void *body = partition != NULL ? bpsr_lane_place(partition, frame) : NULL;
    uplink->arriving = body != NULL ? partition : NULL;
    return body;
}

static void end_receiving(struct bpsr_uplink *uplink) {
    if (uplink->arriving != NULL)
        bpsr_lane_returned(uplink->arriving);
    uplink->arriving = NULL;
}

static void replay(struct bpsr_uplinks *set, const struct bpsr_frame *frame, const void *body) {
    static const struct bpsr_fault misfit = {.status = BPSR_ERR_PROTOCOL,
                                             .cause = BPSR_CAUSE_PROTOCOL,
                                             .text = "a lost server's last results are malformed"};
    struct bpsr_station *station = station_of(set);
    struct bpsr_partition *partition = find(station, frame->slot);
    if (frame->kind == BPSR_FRAME_EVACUATE)
        tell_first_core(station, bpsr_letter_new(station, 0, frame, body));
    else if (partition != NULL && !bpsr_lane_salvage(partition, frame, body))
        fail(station, &misfit);
}

static void on_frame(struct bpsr_uplink *uplink, const struct bpsr_frame *frame, const void *body) {
    struct bpsr_station *station = station_of(uplink->set);
    /* Without a partition, the frame was on its way when that was recalled. */
    struct bpsr_partition *partition = find(station, frame->slot);
    if (frame->kind == BPSR_FRAME_OFFER || frame->kind == BPSR_FRAME_WANTED ||
        frame->kind == BPSR_FRAME_RECORDS)
        tell_first_core(station, bpsr_letter_new(station, bpsr_uplink_number(uplink), frame, body));
    else if (frame->kind == BPSR_FRAME_SALVAGED || frame->kind == BPSR_FRAME_EVACUATE)
        replay(uplink->set, frame, body);
    else if (partition != NULL && !bpsr_lane_act_on(partition, frame, body))
        bpsr_link_reject(&uplink->link, frame);
    end_receiving(uplink);
}

static void on_returned(struct bpsr_uplink *uplink, void *partition) {
    (void)uplink;
    bpsr_lane_returned(partition);
}

/* ---- Ending ---- */

static void close_if_unlinked(struct bpsr_uplinks *set) {
    struct bpsr_station *station = station_of(set);
    if (set->state == BPSR_UPLINKS_OPEN || !bpsr_uplinks_are_gone(set) || station->is_closed)
        return;
    station->is_closed = true;
    bpsr_mail_send(set->core, station->context->core, &station->closing, station->handler->closed);
}

/* A home stays, since it fails its operation once it hears that the rank has gone. */
static void end_visits(struct bpsr_station *station, bool withdraws) {
    bpsr_timer_stop(station->uplinks.core, &station->announcement);
    BPSR_LIST_EACH (node, &station->partitions) {
        struct bpsr_partition *partition = BPSR_CONTAINER(node, struct bpsr_partition, in_station);
        struct bpsr_lane *lane = partition->lane;
        bpsr_lane_cancel(partition, withdraws && !bpsr_partition_is_home(partition));
        bpsr_task_cancel(&lane->pump);
    }
}

static void deliver_withdraw(struct bpsr_mail *mail) {
    struct bpsr_station *station = BPSR_CONTAINER(mail, struct bpsr_station, withdraw);
    end_visits(station, true);
    bpsr_uplinks_notify(&station->uplinks,
                        &(struct bpsr_frame){.kind = BPSR_FRAME_GONE,
                                             .rank = (uint16_t)station->context->roster.node});
}

static void deliver_leave(struct bpsr_mail *mail) {
    struct bpsr_station *station = BPSR_CONTAINER(mail, struct bpsr_station, leave);
    bpsr_uplinks_leave(&station->uplinks);
    close_if_unlinked(&station->uplinks);
}

static void deliver_drop(struct bpsr_mail *mail) {
    struct bpsr_station *station = BPSR_CONTAINER(mail, struct bpsr_station, drop);
    end_visits(station, false);
    bpsr_uplinks_close(&station->uplinks, station->verdict);
    close_if_unlinked(&station->uplinks);
}

void bpsr_station_withdraw(struct bpsr_station *station) {
    mail_to(station, &station->withdraw, deliver_withdraw);
}

void bpsr_station_leave(struct bpsr_station *station) {
    mail_to(station, &station->leave, deliver_leave);
}

void bpsr_station_drop(struct bpsr_station *station, const struct bpsr_fault *verdict) {
    station->verdict = verdict;
    mail_to(station, &station->drop, deliver_drop);
}

static void deliver_farewell(struct bpsr_mail *mail) {
    struct bpsr_lane *lane = BPSR_CONTAINER(mail, struct bpsr_lane, farewell);
    int64_t longest_ns = 0;
    BPSR_LIST_EACH_OF (struct bpsr_uplink, in_set, uplink, &lane->station->uplinks.all) {
        if (uplink->by_number.id.low != lane->number)
            longest_ns = bpsr_max(longest_ns, bpsr_link_round_trip_ns(&uplink->link));
    }
    lane->station->round_trip_ns = longest_ns;
    bpsr_task_cancel(&lane->pump);
    free(lane);
}

void bpsr_station_free_lane(struct bpsr_lane *lane) {
    mail_to(lane->station, &lane->farewell, deliver_farewell);
}

void bpsr_station_init(struct bpsr_station *station, struct bpsr_core *core) {
    static const struct bpsr_uplink_handler handler = {place, on_frame, on_returned, end_receiving,
                                                       replay};
    station->uplinks =
        (struct bpsr_uplinks){.core = core,
                              .handler = &handler,
                              .timeout_ns = station->context->settings.peer_timeout_ns,
                              .shrank = close_if_unlinked};
    bpsr_uplinks_init(&station->uplinks);
    bpsr_store_init(&station->contributions);
    bpsr_map_init(&station->by_slot);
    bpsr_list_init(&station->partitions);
    bpsr_list_init(&station->unopened);
}

void bpsr_station_destroy(struct bpsr_station *station) {
    bpsr_uplinks_destroy(&station->uplinks);
    bpsr_store_destroy(&station->contributions);
    bpsr_map_destroy(&station->by_slot, NULL);
}
