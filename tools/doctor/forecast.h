/* What more CPU servers would gain: the limit of bpsr(7), at the rates that were measured. */
#ifndef DOCTOR_FORECAST_H
#define DOCTOR_FORECAST_H

#include "network.h"

enum {
    FORECAST_ROWS = 5
};

/* The first row is the job as it is, and the last has a server for each machine. */
struct forecast {
    size_t count;
    struct forecast_row {
        uint32_t servers;       /* On spare machines. */
        double seconds_per_gib; /* The least that a push-pull takes. */
        double gain;            /* The first row's time over this one's. */
    } rows[FORECAST_ROWS];
};

/* After diagnose. It has no rows if no rate was measured. */
struct forecast forecast_make(const struct network *network);

#endif
