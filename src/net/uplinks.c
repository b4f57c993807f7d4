#include "net/uplinks.h"

#include <stdlib.h>

#include "reactor/socket.h"

/* A frame on its way to the set's core, or a notice that stands. */
struct notice {
    struct bpsr_mail mail;
    struct bpsr_list in_set;
    struct bpsr_uplinks *set;
    struct bpsr_frame frame;
};

/* A cut or a replay, on its way. */
struct bpsr_uplink_order {
    struct bpsr_mail mail;
    struct bpsr_uplinks *set;
    struct bpsr_uplink_watcher *watcher;
    uint32_t number;
    struct bpsr_list results;
};

/* From the core's pool. */
struct bpsr_kept_result {
    struct bpsr_list node;
    struct bpsr_frame frame;
    uint8_t *body;
};

static struct bpsr_uplink *uplink_of(struct bpsr_link *link) {
    return BPSR_CONTAINER(link, struct bpsr_uplink, link);
}

static struct bpsr_uplink *uplink_at(struct bpsr_list *node) {
    return BPSR_CONTAINER(node, struct bpsr_uplink, in_set);
}

static struct notice *notice_at(struct bpsr_list *node) {
    return BPSR_CONTAINER(node, struct notice, in_set);
}

struct bpsr_uplink *bpsr_uplinks_find(const struct bpsr_uplinks *set, uint32_t number) {
    return (struct bpsr_uplink *)bpsr_map_find(&set->by_number, (struct bpsr_id){number, 0});
}

static void say_goodbye(struct bpsr_uplink *uplink) {
    bpsr_link_send(&uplink->link, &(struct bpsr_frame){.kind = BPSR_FRAME_BYE}, NULL);
    bpsr_link_finish(&uplink->link, uplink->set->timeout_ns);
}

/* ---- Results ---- */

/* NULL without the memory, and the link is then broken. */
static struct bpsr_kept_result *new_result(struct bpsr_link *link, const struct bpsr_frame *frame) {
    struct bpsr_pool *pool = &link->core->pool;
    struct bpsr_kept_result *result = bpsr_pool_get(pool, sizeof *result);
    uint8_t *body = result != NULL ? bpsr_pool_get(pool, frame->length) : NULL;
    if (body == NULL) {
        if (result != NULL)
            bpsr_pool_put(pool, result, sizeof *result);
        bpsr_link_break(link, &bpsr_no_memory);
        return NULL;
    }
    *result = (struct bpsr_kept_result){.frame = *frame, .body = body};
    bpsr_list_init(&result->node);
    return result;
}

static void free_result(struct bpsr_link *link, struct bpsr_kept_result *result) {
    bpsr_list_remove(&result->node);
    bpsr_pool_put(&link->core->pool, result->body, result->frame.length);
    bpsr_pool_put(&link->core->pool, result, sizeof *result);
}

/* A result comes once for each of the machine's members that it is for. */
static void on_result(struct bpsr_uplink *uplink, const struct bpsr_frame *frame,
                      const void *body) {
    struct bpsr_kept_result *result = uplink->next_result;
    uplink->next_result = NULL;
    if (result == NULL && (result = new_result(&uplink->link, frame)) == NULL)
        return;
    if (body != result->body)
        memcpy(result->body, body, frame->length);
    bool is_new = frame->result != uplink->last_result;
    uplink->last_result = frame->result;
    uplink->set->handler->frame(uplink, frame, result->body);
    if (is_new)
        bpsr_list_append(&uplink->results, &result->node);
    else
        free_result(&uplink->link, result);
}

static void forget_result(struct bpsr_uplink *uplink, uint32_t number) {
    BPSR_LIST_EACH_OF (struct bpsr_kept_result, node, result, &uplink->results) {
        if (result->frame.result == number) {
            free_result(&uplink->link, result);
            return;
        }
    }
}

static void on_confirmed(struct bpsr_uplink *uplink, const uint8_t *numbers, uint32_t bytes) {
    for (uint32_t number, used = 0; used + sizeof number <= bytes; used += sizeof number) {
        memcpy(&number, numbers + used, sizeof number);
        forget_result(uplink, number);
    }
    if (uplink->set->state == BPSR_UPLINKS_LEAVING && bpsr_list_empty(&uplink->results))
        say_goodbye(uplink);
}

/* From the pool to the heap, for core 0, or to nowhere. */
static void give_up_results(struct bpsr_uplink *uplink, bool copies) {
    struct bpsr_list kept;
    bpsr_list_take(&kept, &uplink->results);
    BPSR_LIST_EACH_OF (struct bpsr_kept_result, node, result, &kept) {
        result->frame.lane = bpsr_uplink_number(uplink);
        struct bpsr_result *copy = copies ? bpsr_result_new(&result->frame, result->body) : NULL;
        if (copy != NULL)
            bpsr_list_append(&uplink->results, &copy->node);
        else if (copies)
            uplink->link.fault = bpsr_no_memory;
        free_result(&uplink->link, result);
    }
}

/* ---- Frames ---- */

static void deliver_welcome(struct bpsr_mail *mail) {
    struct notice *notice = BPSR_CONTAINER(mail, struct notice, mail);
    notice->set->watcher->welcomed(notice->set->watcher, notice->frame.lane);
    free(notice);
}

static void on_welcome(struct bpsr_uplink *uplink) {
    struct bpsr_uplinks *set = uplink->set;
    struct notice *notice = malloc(sizeof *notice);
    if (notice == NULL) {
        bpsr_link_break(&uplink->link, &bpsr_no_memory);
        return;
    }
    *notice = (struct notice){.set = set, .frame.lane = bpsr_uplink_number(uplink)};
    bpsr_mail_send(set->core, bpsr_first_core(set->core), &notice->mail, deliver_welcome);
}

/* What a relay passes on has a lane, and is kept there. */
static bool is_kept(const struct bpsr_frame *frame) {
    return bpsr_frame_is_result(frame) && frame->lane == 0;
}

/* A result is whole before any of it overwrites an input. */
static void *place(struct bpsr_link *link, const struct bpsr_frame *frame) {
    struct bpsr_uplink *uplink = uplink_of(link);
    if (!is_kept(frame))
        return uplink->set->handler->place(uplink, frame);
    uplink->next_result = new_result(link, frame);
    return uplink->next_result != NULL ? uplink->next_result->body : NULL;
}

static void on_frame(struct bpsr_link *link, const struct bpsr_frame *frame, const void *body) {
    struct bpsr_uplink *uplink = uplink_of(link);
    if (is_kept(frame))
        on_result(uplink, frame, body);
    else if (frame->kind == BPSR_FRAME_CONFIRMED)
        on_confirmed(uplink, body, frame->length);
    else if (frame->kind == BPSR_FRAME_WELCOME)
        on_welcome(uplink);
    else if (frame->kind == BPSR_FRAME_BYE)
        bpsr_link_close(link);
    else if (frame->kind == BPSR_FRAME_ABORT)
        bpsr_link_take_verdict(link, frame, body);
    else
        uplink->set->handler->frame(uplink, frame, body);
}

static void on_borrowed(struct bpsr_link *link, const struct bpsr_frame *frame,
                        const struct bpsr_loan *loan) {
    on_frame(link, frame, loan->bytes);
    bpsr_loan_return(loan);
}

static void on_returned(struct bpsr_link *link, void *owner) {
    uplink_of(link)->set->handler->returned(uplink_of(link), owner);
}

/* ---- Ending ---- */

void bpsr_uplinks_leave(struct bpsr_uplinks *set) {
    if (set->state == BPSR_UPLINKS_OPEN)
        set->state = BPSR_UPLINKS_LEAVING;
    BPSR_LIST_EACH_OF (struct bpsr_uplink, in_set, uplink, &set->all) {
        if (bpsr_list_empty(&uplink->results))
            say_goodbye(uplink);
    }
}

void bpsr_uplinks_close(struct bpsr_uplinks *set, const struct bpsr_fault *verdict) {
    set->state = BPSR_UPLINKS_DROPPED;
    BPSR_LIST_EACH_OF (struct bpsr_uplink, in_set, uplink, &set->all) {
        if (verdict != NULL)
            bpsr_link_pass_verdict(&uplink->link, verdict);
        else
            bpsr_link_close(&uplink->link);
    }
}

static void deliver_break(struct bpsr_mail *mail) {
    struct bpsr_uplink *uplink = BPSR_CONTAINER(mail, struct bpsr_uplink, mail);
    struct bpsr_uplink_watcher *watcher = uplink->set->watcher;
    watcher->broke(watcher, bpsr_uplink_number(uplink), &uplink->link.fault, &uplink->results);
    bpsr_results_free(&uplink->results);
    free(uplink);
}

static void deliver_was_cut(struct bpsr_mail *mail) {
    struct bpsr_uplink_order *cut = BPSR_CONTAINER(mail, struct bpsr_uplink_order, mail);
    cut->watcher->cut(cut->watcher);
    free(cut);
}

static void on_closed(struct bpsr_link *link) {
    struct bpsr_uplink *uplink = uplink_of(link);
    struct bpsr_uplinks *set = uplink->set;
    struct bpsr_uplink_order *cut = uplink->cut;
    bool is_news = link->fault.status != 0 && set->state != BPSR_UPLINKS_DROPPED &&
                   (set->state == BPSR_UPLINKS_OPEN || !bpsr_list_empty(&uplink->results));
    set->handler->closed(uplink);
    if (uplink->next_result != NULL)
        free_result(link, uplink->next_result);
    give_up_results(uplink, is_news);
    bpsr_map_remove(&set->by_number, &uplink->by_number);
    bpsr_list_remove(&uplink->in_set);
    if (is_news)
        bpsr_mail_send(set->core, bpsr_first_core(set->core), &uplink->mail, deliver_break);
    else
        free(uplink);
    if (cut != NULL)
        bpsr_mail_send(set->core, bpsr_first_core(set->core), &cut->mail, deliver_was_cut);
    set->shrank(set);
}

/* ---- Notices ---- */

static bool keep_notice(struct bpsr_uplinks *set, const struct bpsr_frame *frame) {
    struct notice *notice = malloc(sizeof *notice);
    if (notice == NULL)
        return false;
    notice->frame = *frame;
    bpsr_list_append(&set->notices, &notice->in_set);
    return true;
}

static void take_notice_back(struct bpsr_uplinks *set, const struct bpsr_frame *frame) {
    BPSR_LIST_EACH (node, &set->notices) {
        struct notice *notice = notice_at(node);
        if (notice->frame.rank == frame->rank && bpsr_id_equal(notice->frame.slot, frame->slot)) {
            bpsr_list_remove(node);
            free(notice);
        }
    }
}

void bpsr_uplinks_notify(struct bpsr_uplinks *set, const struct bpsr_frame *notice) {
    bool is_kept = true;
    if (notice->kind == BPSR_FRAME_JOIN_ENDED)
        take_notice_back(set, notice);
    else
        is_kept = keep_notice(set, notice);
    BPSR_LIST_EACH (node, &set->all) {
        if (is_kept)
            bpsr_link_send(&uplink_at(node)->link, notice, NULL);
        else
            bpsr_link_break(&uplink_at(node)->link, &bpsr_no_memory);
    }
}

/* ---- Mail from core 0 ---- */

static void deliver_uplink(struct bpsr_mail *mail) {
    static const struct bpsr_link_handler handler = {place, on_frame, on_returned, on_closed,
                                                     on_borrowed};
    struct bpsr_uplink *uplink = BPSR_CONTAINER(mail, struct bpsr_uplink, mail);
    struct bpsr_uplinks *set = uplink->set;
    bpsr_list_init(&uplink->results);
    bpsr_map_insert(&set->by_number, &uplink->by_number);
    bpsr_list_append(&set->all, &uplink->in_set);
    bpsr_link_open(&uplink->link, set->core, &uplink->connection, set->timeout_ns, &handler);
    BPSR_LIST_EACH (node, &set->notices) {
        bpsr_link_send(&uplink->link, &notice_at(node)->frame, NULL);
    }
    if (set->state != BPSR_UPLINKS_OPEN)
        say_goodbye(uplink);
}

bool bpsr_uplinks_add(struct bpsr_uplinks *set, uint32_t number,
                      const struct bpsr_connection *connection,
                      struct bpsr_uplink_watcher *watcher) {
    struct bpsr_uplink *uplink = malloc(sizeof *uplink);
    if (uplink == NULL) {
        bpsr_socket_close(connection->fd);
        return false;
    }
    *uplink =
        (struct bpsr_uplink){.by_number.id.low = number, .set = set, .connection = *connection};
    set->watcher = watcher;
    bpsr_mail_send(bpsr_first_core(set->core), set->core, &uplink->mail, deliver_uplink);
    return true;
}

static void deliver_frame(struct bpsr_mail *mail) {
    struct notice *notice = BPSR_CONTAINER(mail, struct notice, mail);
    struct bpsr_uplink *uplink = bpsr_uplinks_find(notice->set, notice->frame.lane);
    if (notice->frame.kind != BPSR_FRAME_BYE)
        bpsr_uplinks_notify(notice->set, &notice->frame);
    else if (uplink != NULL)
        say_goodbye(uplink);
    free(notice);
}

bool bpsr_uplinks_post(struct bpsr_uplinks *set, const struct bpsr_frame *notice) {
    struct notice *letter = malloc(sizeof *letter);
    if (letter == NULL)
        return false;
    *letter = (struct notice){.set = set, .frame = *notice};
    bpsr_mail_send(bpsr_first_core(set->core), set->core, &letter->mail, deliver_frame);
    return true;
}

bool bpsr_uplinks_drop(struct bpsr_uplinks *set, uint32_t number) {
    return bpsr_uplinks_post(set, &(struct bpsr_frame){.kind = BPSR_FRAME_BYE, .lane = number});
}

/* NULL without the memory. */
static struct bpsr_uplink_order *new_order(struct bpsr_uplinks *set, uint32_t number) {
    struct bpsr_uplink_order *order = malloc(sizeof *order);
    if (order != NULL)
        *order = (struct bpsr_uplink_order){.set = set, .number = number};
    return order;
}

static void deliver_cut(struct bpsr_mail *mail) {
    static const struct bpsr_fault lost = {.status = BPSR_ERR_PEER, .text = "it was given up"};
    struct bpsr_uplink_order *cut = BPSR_CONTAINER(mail, struct bpsr_uplink_order, mail);
    struct bpsr_core *core = cut->set->core;
    struct bpsr_uplink *uplink = bpsr_uplinks_find(cut->set, cut->number);
    if (uplink == NULL || uplink->cut != NULL) {
        bpsr_mail_send(core, bpsr_first_core(core), mail, deliver_was_cut);
        return;
    }
    uplink->cut = cut;
    bpsr_link_break(&uplink->link, &lost);
}

bool bpsr_uplinks_cut(struct bpsr_uplinks *set, uint32_t number,
                      struct bpsr_uplink_watcher *watcher) {
    struct bpsr_uplink_order *cut = new_order(set, number);
    if (cut == NULL)
        return false;
    cut->watcher = watcher;
    bpsr_mail_send(bpsr_first_core(set->core), set->core, &cut->mail, deliver_cut);
    return true;
}

static void deliver_replay(struct bpsr_mail *mail) {
    struct bpsr_uplink_order *replay = BPSR_CONTAINER(mail, struct bpsr_uplink_order, mail);
    struct bpsr_uplinks *set = replay->set;
    BPSR_LIST_EACH_OF (struct bpsr_result, node, result, &replay->results) {
        struct bpsr_frame frame = result->frame;
        frame.value = frame.kind;
        frame.kind = BPSR_FRAME_SALVAGED;
        set->handler->replay(set, &frame, result->body);
    }
    set->handler->replay(
        set, &(struct bpsr_frame){.kind = BPSR_FRAME_EVACUATE, .lane = replay->number}, NULL);
    bpsr_results_free(&replay->results);
    free(replay);
}

bool bpsr_uplinks_replay(struct bpsr_uplinks *set, uint32_t number, struct bpsr_list *results) {
    struct bpsr_uplink_order *replay = new_order(set, number);
    if (replay == NULL)
        return false;
    bpsr_list_take(&replay->results, results);
    bpsr_mail_send(bpsr_first_core(set->core), set->core, &replay->mail, deliver_replay);
    return true;
}

void bpsr_uplinks_init(struct bpsr_uplinks *set) {
    bpsr_map_init(&set->by_number);
    bpsr_list_init(&set->all);
    bpsr_list_init(&set->notices);
}

void bpsr_uplinks_destroy(struct bpsr_uplinks *set) {
    for (struct bpsr_list *node; (node = bpsr_list_pop(&set->notices)) != NULL;)
        free(notice_at(node));
    bpsr_map_destroy(&set->by_number, NULL);
}
