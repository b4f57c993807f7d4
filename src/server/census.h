/* Answers the scheduler's SURVEY. The report visits each core in turn, by mail. On core 0. */
#ifndef BPSR_SERVER_CENSUS_H
#define BPSR_SERVER_CENSUS_H

#include "net/report.h"
#include "server/server.h"

/* It and its server must last while it is running, or until the reactor has stopped. */
struct bpsr_census {
    /* The owner sets these first. */
    struct bpsr_server *server;
    void (*complete)(struct bpsr_census *census); /* May be NULL. Adds to the report. */

    bool running;
    struct bpsr_mail mail;
    struct bpsr_core *core;
    struct bpsr_slots *slots;
    struct bpsr_report report;
};

/* Does nothing while one is running, since that one's report will serve. */
void bpsr_census_take(struct bpsr_census *census);

#endif
