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

static struct bpsr_uplink *uplink_at(struct bpsr_list *node) {
    return BPSR_CONTAINER(node, struct bpsr_uplink, in_set);
}

static struct notice *notice_at(struct bpsr_list *node) {
    return BPSR_CONTAINER(node, struct notice, in_set);
}

struct bpsr_uplink *bpsr_uplinks_find(const struct bpsr_uplinks *set, uint32_t number) {
    return (struct bpsr_uplink *)bpsr_map_find(&set->by_number, (struct bpsr_id){number, 0});
}

/* ---- Ending ---- */

static void say_goodbye(struct bpsr_uplink *uplink) {
    bpsr_link_send(&uplink->link, &(struct bpsr_frame){.kind = BPSR_FRAME_BYE}, NULL);
    bpsr_link_finish(&uplink->link, uplink->set->timeout_ns);
}

void bpsr_uplinks_close(struct bpsr_uplinks *set, bool goodbye) {
    set->is_closing = true;
    BPSR_LIST_EACH (node, &set->all) {
        if (goodbye)
            say_goodbye(uplink_at(node));
        else
            bpsr_link_close(&uplink_at(node)->link);
    }
}

static void deliver_break(struct bpsr_mail *mail) {
    struct bpsr_uplink *uplink = BPSR_CONTAINER(mail, struct bpsr_uplink, mail);
    struct bpsr_uplink_watcher *watcher = uplink->set->watcher;
    watcher->broke(watcher, (uint32_t)uplink->by_number.id.low, &uplink->link.fault);
    free(uplink);
}

void bpsr_uplink_closed(struct bpsr_uplink *uplink) {
    struct bpsr_uplinks *set = uplink->set;
    bpsr_map_remove(&set->by_number, &uplink->by_number);
    bpsr_list_remove(&uplink->in_set);
    if (uplink->link.fault.status != 0 && !set->is_closing)
        bpsr_mail_send(set->core, bpsr_first_core(set->core), &uplink->mail, deliver_break);
    else
        free(uplink);
    set->shrank(set);
}

/* ---- The server's word on a link ---- */

static void deliver_welcome(struct bpsr_mail *mail) {
    struct notice *notice = BPSR_CONTAINER(mail, struct notice, mail);
    notice->set->watcher->welcomed(notice->set->watcher, notice->frame.lane);
    free(notice);
}

bool bpsr_uplink_act_on(struct bpsr_uplink *uplink, const struct bpsr_frame *frame) {
    struct bpsr_uplinks *set = uplink->set;
    if (frame->kind == BPSR_FRAME_BYE)
        bpsr_link_close(&uplink->link);
    if (frame->kind != BPSR_FRAME_WELCOME)
        return frame->kind == BPSR_FRAME_BYE;
    struct notice *notice = malloc(sizeof *notice);
    if (notice == NULL) {
        bpsr_link_break(&uplink->link, &bpsr_no_memory);
        return true;
    }
    *notice = (struct notice){.set = set, .frame.lane = (uint32_t)uplink->by_number.id.low};
    bpsr_mail_send(set->core, bpsr_first_core(set->core), &notice->mail, deliver_welcome);
    return true;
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
    struct bpsr_uplink *uplink = BPSR_CONTAINER(mail, struct bpsr_uplink, mail);
    struct bpsr_uplinks *set = uplink->set;
    bpsr_map_insert(&set->by_number, &uplink->by_number);
    bpsr_list_append(&set->all, &uplink->in_set);
    bpsr_link_open(&uplink->link, set->core, &uplink->connection, set->timeout_ns, set->handler);
    BPSR_LIST_EACH (node, &set->notices) {
        bpsr_link_send(&uplink->link, &notice_at(node)->frame, NULL);
    }
    if (set->is_closing)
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
