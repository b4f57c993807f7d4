/* Picks the root cause among failed children, and reports it. One death fails all the others within
 * milliseconds, often before the kernel has finished with the first, so order alone misleads. */
#ifndef BPSR_RUN_BLAME_H
#define BPSR_RUN_BLAME_H

#include "base/util.h"
#include "child.h"

/* Failures closer than this say nothing by their order. */
#define NEARLY_TOGETHER_NS (250 * BPSR_MILLISECOND)

/* Starts zeroed. */
struct blame {
    const struct child *culprit; /* NULL while no child has failed. */
    int64_t first_failure_ns;
    int failure_count;
};

/* Call for each child that fails without having been told to end, in the order that they do. */
void blame_consider(struct blame *blame, const struct child *failed);

/* Says who failed, how, and with what last lines. There must be a culprit. */
void blame_report(const struct blame *blame, struct sink *sink);

/* "SIGTERM", or "signal 40" for one without a name. */
struct signal_name {
    char text[24];
};
struct signal_name signal_name(int signal);

#endif
