/* Joins the job as a trainer would, measures its links, and brings all that the ranks have found
 * to rank 0. */
#ifndef DOCTOR_TOUR_H
#define DOCTOR_TOUR_H

#include "network.h"
#include "worker/lanes/lanes.h"

struct tour {
    /* The caller sets these. */
    struct findings *findings;
    int64_t duration_ns; /* Of each measurement of a rate. */

    bpsr_job *job;
    struct network network;
    struct bpsr_dial_watcher watcher;
};

/* 0, and rank 0 then has every rank's findings and the whole network. Otherwise the job has failed,
 * bpsr_error() says why, and each rank has what it saw itself, which may be no node at all. */
int tour_run(struct tour *tour);

/* Leaves the job. If it still runs, every rank gets rank 0's status. */
int tour_end(struct tour *tour, int status);

#endif
