/* Measures one link, with operations of a group that is this rank alone and is pinned to one
 * server. A broadcast then only goes there, and a push-pull comes back too. So the bytes take the
 * lanes that a trainer's would, and the other end needn't know. */
#ifndef DOCTOR_PROBE_H
#define DOCTOR_PROBE_H

#include "network.h"

struct probe {
    bpsr_job *job;
    int64_t duration_ns; /* Of each measurement of a rate. */
    uint8_t *memory;     /* Free it at the end. */
};

/* Each fills a field of link, whose target must have lanes, and returns 0. Otherwise bpsr_error()
 * says why. The last two need the round trip. */
int probe_round_trip(struct probe *probe, struct link *link);
int probe_rate(struct probe *probe, struct link *link);
int probe_echo_rate(struct probe *probe, struct link *link);

#endif
