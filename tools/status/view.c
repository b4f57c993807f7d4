#include "view.h"

struct rates view_rates(const struct view *view, uint32_t node) {
    if (node >= view->before.overview.node_count || !bpsr_survey_heard(&view->before, node) ||
        !bpsr_survey_heard(&view->now, node))
        return (struct rates){0};
    const struct bpsr_report *before = &view->before.reports[node], *now = &view->now.reports[node];
    /* The next job at the same address starts from 0 again. */
    if (now->clock_ns <= before->clock_ns ||
        view->before.overview.nodes[node].process != view->now.overview.nodes[node].process)
        return (struct rates){0};
    double seconds = bpsr_seconds(now->clock_ns - before->clock_ns);
#define RATE(field)                                                                                \
    (now->field > before->field ? (double)(now->field - before->field) / seconds : 0)
    return (struct rates){RATE(operations), RATE(operation_bytes), RATE(counters.pushed_bytes),
                          RATE(counters.pulled_bytes), RATE(counters.summed_bytes)};
#undef RATE
}

double view_load(const struct view *view, uint32_t node) {
    double own = view_rates(view, node).summed_bytes, total = 0;
    for (uint32_t other = 0; own > 0 && other < view->now.overview.node_count; other++)
        total += view_rates(view, other).summed_bytes;
    return total > 0 ? own / total : 0;
}

const char *view_state(const struct view *view, uint32_t node) {
    if (!view->now.overview.job.is_running)
        return "joined";
    if (view->now.overview.nodes[node].has_left)
        return "left";
    return bpsr_survey_heard(&view->now, node) ? "running" : "silent";
}
