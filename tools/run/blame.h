/* Picks the root cause among failed children, and reports it. One death fails all the others within
 * milliseconds, often before the kernel has finished with the first, so order alone misleads.
 * The best witness is the library, which names the culprit of each error that a child gets. */
#ifndef BPSR_RUN_BLAME_H
#define BPSR_RUN_BLAME_H

#include "base/util.h"
#include "child.h"

/* Failures closer than this say nothing by their order. */
#define NEARLY_TOGETHER_NS (250 * BPSR_MILLISECOND)

/* Starts zeroed. */
struct blame {
    struct bpsr_notice accusation; /* The first that a failed child made. */
    bool culprit_followed;         /* It accused another. */
    const struct child *culprit;   /* NULL while no child has failed. */
    int64_t first_failure_ns;
    const struct child **failures;
    int failure_count;
};

/* Frees what it holds, and starts it again. */
void blame_clear(struct blame *blame);

/* Call for each child that fails without having been told to end, in the order that they do. */
void blame_consider(struct blame *blame, const struct child *failed);

/* Whether a child that is still running is the likely cause, and on its way out. */
bool blame_awaits(const struct blame *blame, const struct child *running);

/* Says who failed, how, and with what last lines. There must be a culprit. */
void blame_report(const struct blame *blame, struct sink *sink);

/* "SIGTERM", or "signal 40" for one without a name. */
struct signal_name {
    char text[24];
};
struct signal_name signal_name(int signal);

#endif
