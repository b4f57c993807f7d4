#include "worker/lanes/station.h"

#include "ops/copy.h"

/* Long enough for a burst of submissions to share one frame train, and for a small one to be
 * pushed instead; short against the time that a window takes to drain. */
#define ANNOUNCEMENT_DELAY_NS BPSR_MILLISECOND
#define WARNING_SPACING_NS (10 * BPSR_SECOND)
/* A result this large has left the cache by the time that its caller sees it. */
#define UNCACHED_TENSOR_BYTES (32 << 20)

static struct bpsr_station *station_of(struct bpsr_link *link) {
    return BPSR_CONTAINER(bpsr_uplink_of(link)->set, struct bpsr_station, uplinks);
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

static void deliver_letter(struct bpsr_mail *mail) {
    struct bpsr_letter *letter = BPSR_CONTAINER(mail, struct bpsr_letter, mail);
    const struct bpsr_frame *frame = &letter->frame;
    struct bpsr_partition *partition = find(letter->station, frame->slot);
    struct bpsr_uplink *uplink = bpsr_uplinks_find(&letter->station->uplinks, letter->link);
    if (partition != NULL && frame->kind == BPSR_FRAME_CANCEL)
        bpsr_lane_cancel(partition, true);
    else if (partition != NULL && frame->kind == BPSR_FRAME_MOVE)
        bpsr_lane_move(partition, frame->value);
    else if (uplink != NULL && frame->kind != BPSR_FRAME_CANCEL && frame->kind != BPSR_FRAME_MOVE)
        bpsr_link_send(&uplink->link, frame, letter->body);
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

static void *place(struct bpsr_link *link, const struct bpsr_frame *frame) {
    struct bpsr_partition *partition =
        frame->kind == BPSR_FRAME_ANSWER ? find(station_of(link), frame->slot) : NULL;
    void *body = partition != NULL ? bpsr_lane_place(partition, frame) : NULL;
    bpsr_uplink_of(link)->arriving = body != NULL ? partition : NULL;
    return body;
}

static void end_receiving(struct bpsr_uplink *uplink) {
    if (uplink->arriving != NULL)
        bpsr_lane_returned(uplink->arriving);
    uplink->arriving = NULL;
}

static void pass_on(struct bpsr_link *link, const struct bpsr_frame *frame, const void *body) {
    struct bpsr_station *station = station_of(link);
    struct bpsr_letter *letter =
        bpsr_letter_new(station, (uint32_t)bpsr_uplink_of(link)->by_number.id.low, frame, body);
    if (letter != NULL)
        bpsr_mail_send(link->core, station->context->core, &letter->mail, station->handler->heard);
    else
        bpsr_link_break(link, &bpsr_no_memory);
}

static void on_frame(struct bpsr_link *link, const struct bpsr_frame *frame, const void *body) {
    struct bpsr_uplink *uplink = bpsr_uplink_of(link);
    /* Without a partition, the frame was on its way when that was recalled. */
    struct bpsr_partition *partition = find(station_of(link), frame->slot);
    bool is_misplaced =
        frame->kind == BPSR_FRAME_ANSWER && frame->length > 0 && uplink->arriving != partition;
    if (frame->kind == BPSR_FRAME_OFFER || frame->kind == BPSR_FRAME_WANTED ||
        frame->kind == BPSR_FRAME_RECORDS)
        pass_on(link, frame, body);
    else if (!bpsr_uplink_act_on(uplink, frame) && partition != NULL &&
             (is_misplaced || !bpsr_lane_act_on(partition, frame, body)))
        bpsr_link_reject(link, frame);
    end_receiving(uplink);
}

static void on_borrowed(struct bpsr_link *link, const struct bpsr_frame *frame,
                        const struct bpsr_loan *loan) {
    void *body = place(link, frame);
    const struct bpsr_partition *partition = bpsr_uplink_of(link)->arriving;
    if (body != NULL && partition->op->bytes >= UNCACHED_TENSOR_BYTES &&
        partition->op->anchor.record_count == 0 &&
        partition->op->description.memory == BPSR_MEMORY_HOST)
        bpsr_copy_past_cache(body, loan->bytes, frame->length);
    else if (body != NULL)
        memcpy(body, loan->bytes, frame->length);
    on_frame(link, frame, body != NULL ? body : loan->bytes);
    bpsr_loan_return(loan);
}

static void on_returned(struct bpsr_link *link, void *partition) {
    (void)link;
    bpsr_lane_returned(partition);
}

static void on_closed(struct bpsr_link *link) {
    end_receiving(bpsr_uplink_of(link));
    bpsr_uplink_closed(bpsr_uplink_of(link));
}

/* ---- Ending ---- */

static void close_if_unlinked(struct bpsr_uplinks *set) {
    struct bpsr_station *station = BPSR_CONTAINER(set, struct bpsr_station, uplinks);
    if (!set->is_closing || !bpsr_uplinks_are_gone(set) || station->is_closed)
        return;
    station->is_closed = true;
    bpsr_mail_send(set->core, station->context->core, &station->closing, station->handler->closed);
}

/* A home stays, since it fails its operation once it hears that the rank has gone. */
static void close_links(struct bpsr_station *station, bool goodbye) {
    bpsr_timer_stop(station->uplinks.core, &station->announcement);
    BPSR_LIST_EACH (node, &station->partitions) {
        struct bpsr_partition *partition = BPSR_CONTAINER(node, struct bpsr_partition, in_station);
        struct bpsr_lane *lane = partition->lane;
        bpsr_lane_cancel(partition, goodbye && !bpsr_partition_is_home(partition));
        bpsr_task_cancel(&lane->pump);
    }
    if (goodbye)
        bpsr_uplinks_notify(&station->uplinks,
                            &(struct bpsr_frame){.kind = BPSR_FRAME_GONE,
                                                 .rank = (uint16_t)station->context->roster.node});
    bpsr_uplinks_close(&station->uplinks, goodbye);
    close_if_unlinked(&station->uplinks);
}

static void deliver_leave(struct bpsr_mail *mail) {
    close_links(BPSR_CONTAINER(mail, struct bpsr_station, leave), true);
}

static void deliver_drop(struct bpsr_mail *mail) {
    close_links(BPSR_CONTAINER(mail, struct bpsr_station, drop), false);
}

void bpsr_station_leave(struct bpsr_station *station) {
    mail_to(station, &station->leave, deliver_leave);
}

void bpsr_station_drop(struct bpsr_station *station) {
    mail_to(station, &station->drop, deliver_drop);
}

static void deliver_farewell(struct bpsr_mail *mail) {
    struct bpsr_lane *lane = BPSR_CONTAINER(mail, struct bpsr_lane, farewell);
    int64_t longest_ns = 0;
    BPSR_LIST_EACH_OF (struct bpsr_uplink, in_set, uplink, &lane->station->uplinks.all) {
        if (uplink->by_number.id.low != lane->number)
            longest_ns = bpsr_max(longest_ns, uplink->connection.round_trip_ns);
    }
    lane->station->round_trip_ns = longest_ns;
    bpsr_task_cancel(&lane->pump);
    free(lane);
}

void bpsr_station_free_lane(struct bpsr_lane *lane) {
    mail_to(lane->station, &lane->farewell, deliver_farewell);
}

void bpsr_station_init(struct bpsr_station *station, struct bpsr_core *core) {
    static const struct bpsr_link_handler handler = {place, on_frame, on_returned, on_closed,
                                                     on_borrowed};
    station->uplinks =
        (struct bpsr_uplinks){.core = core,
                              .handler = &handler,
                              .timeout_ns = station->context->settings.peer_timeout_ns,
                              .shrank = close_if_unlinked};
    bpsr_uplinks_init(&station->uplinks);
    bpsr_map_init(&station->by_slot);
    bpsr_list_init(&station->partitions);
    bpsr_list_init(&station->unopened);
}

void bpsr_station_destroy(struct bpsr_station *station) {
    bpsr_uplinks_destroy(&station->uplinks);
    bpsr_map_destroy(&station->by_slot, NULL);
}
