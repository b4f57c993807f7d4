/* What this process can learn of those that started it. It reads files: not for reactors. */
#ifndef BPSR_BASE_ANCESTRY_H
#define BPSR_BASE_ANCESTRY_H

#include <limits.h>

#define BPSR_UNKNOWN_ANCESTOR INT_MAX

/* Who gave the environment's variable its value: 0 for this process, 1 for its parent, and so on.
 * That is the nearest that didn't start with the value, or whose environment can't be read.
 * BPSR_UNKNOWN_ANCESTOR if name is NULL or not in the environment. */
int bpsr_ancestor_who_set(const char *name);

/* The process id of the ancestor that made the socket pair of which fd is one end; 0 if none did.
 */
int bpsr_ancestor_behind(int fd);

#endif
