/* Finds this process's descendants through /proc, whatever group or session they have moved to.
 * A caller that is a subreaper also keeps sight of those whose parent has died. */
#ifndef BPSR_RUN_DESCENDANTS_H
#define BPSR_RUN_DESCENDANTS_H

#include <stddef.h>
#include <sys/types.h>

/* The caller frees pids. */
struct descendants {
    pid_t *pids;
    size_t count;
};

/* Parents first, leaving out spared (may be NULL) and their own descendants.
 * One that is being forked meanwhile may be missed. */
struct descendants descendants_find(const struct descendants *spared);

#endif
