/* Keeps a reactor from sleeping while a small call is under way, since waking it takes as long as
 * the network does. It yields its processor whenever it has found nothing, so it may share that
 * with its caller and with other ranks. On one core. */
#ifndef BPSR_REACTOR_LOOKOUT_H
#define BPSR_REACTOR_LOOKOUT_H

#include <stdbool.h>
#include <stdint.h>

/* Zeroed, it is not kept. */
struct bpsr_lookout {
    bool found_nothing; /* In the last turn. The loop sets it. */
    uint32_t distrust;
    int64_t until_ns;
};

void bpsr_lookout_begin(struct bpsr_lookout *lookout, int64_t now_ns);

/* Before a wait: true if that is not to sleep. */
bool bpsr_lookout_keep(struct bpsr_lookout *lookout, int64_t now_ns);

#endif
