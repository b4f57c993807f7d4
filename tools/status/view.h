/* A job between two surveys, and the ways to show it. */
#ifndef BPSR_STATUS_VIEW_H
#define BPSR_STATUS_VIEW_H

#include "observer/survey.h"

struct view {
    struct bpsr_locator job;
    struct bpsr_name_part id; /* If it is set, the scheduler should have a job with it. */
    int32_t process;          /* Or else 0, or a worker of the job that is wanted. */
    struct bpsr_survey before, now;
};

/* Each second, between the surveys. Zeros for a node that didn't answer both. */
struct rates {
    double operations, operation_bytes, pushed_bytes, pulled_bytes, summed_bytes;
};

struct rates view_rates(const struct view *view, uint32_t node);

/* Its part of all that the servers summed, from 0 to 1. */
double view_load(const struct view *view, uint32_t node);

/* "joined", "running", "left" or "silent". */
const char *view_state(const struct view *view, uint32_t node);

static inline const char *view_role(const struct view *view, uint32_t node) {
    return view->now.overview.nodes[node].role == BPSR_ROLE_WORKER ? "rank" : "server";
}

void view_print_table(const struct view *view);

/* One line. Ends the process if it can't be written. */
void view_print_json(const struct view *view);

#endif
