/* What the library tells of one child, or of a process that the child has started. It comes on a
 * socket with a name, since a script or an interpreter may not pass a descriptor on. */
#ifndef BPSR_RUN_NOTICES_H
#define BPSR_RUN_NOTICES_H

#include "base/notify.h"
#include "support.h"

struct notices {
    int fd;
    struct random_text name;  /* For BPSR_NOTIFY_SOCKET. */
    struct bpsr_node_id self; /* In the job that it joined last. */
    bool has_joined;
    struct bpsr_notice failure; /* The last since then; zeros if there is none. */
    int64_t failure_ns;
};

/* Until it joins, the child is taken for rank, unless that is BPSR_UNSET. Returns 0 or an errno. */
int notices_open(struct notices *notices, int rank);

/* Takes in those that are waiting. */
void notices_read(struct notices *notices);

#endif
