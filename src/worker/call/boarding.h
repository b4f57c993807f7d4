/* Decides whether a call runs on the board, on its caller's thread, or goes to the engine on core
 * 0.
 *
 * A call takes the board only while the engine has none of the rank's, and whatever comes next
 * waits on core 0 until the board is vacant again. So its thread is alone with the counts of
 * collectives, the tables and the journal's record of finished calls, and no call can share its
 * memory.
 *
 * The call rests until its caller waits for it. If that doesn't happen soon, or another call comes,
 * the engine takes it. */
#ifndef BPSR_WORKER_BOARDING_H
#define BPSR_WORKER_BOARDING_H

#include "net/report.h"
#include "worker/board/sitting.h"

struct bpsr_boarding {
    struct bpsr_board board;

    /* Any thread's. */
    _Atomic uint32_t traffic; /* Whether the board is taken, and what the engine has or will get. */
    _Atomic(struct bpsr_op *) resting; /* Whoever takes it from here has the board. */
    _Atomic int64_t rested_ns;
    _Atomic(struct bpsr_event_count *) events; /* Those that the call may be waiting on. */
    _Atomic uint32_t visitors;                 /* Threads that are still mailing core 0. */
    atomic_bool is_swept;
    _Atomic uint64_t calls_run;
    _Atomic uint64_t late_ns; /* For which this rank has kept a table waiting. */

    /* Of the thread that has the board. */
    enum bpsr_outcome outcome;
    uint32_t culprit;

    /* Core 0's. */
    struct bpsr_inbox held;
    struct bpsr_mail sweeping, logging;
    struct bpsr_timer sweep;
    uint64_t reported_late_ns;
    bool owes_log, is_closed;
};

/* ---- On callers' threads ---- */

/* Takes over the engine's reference. */
void bpsr_boarding_submit(struct bpsr_op *op);

/* If the call is resting: runs it or, unless blocks, hands it to the engine. */
void bpsr_boarding_attend(struct bpsr_op *op, bool blocks);

/* For mail that must follow the calls that were made before it. Its deliver begins with
 * bpsr_boarding_admit, and bpsr_boarding_discharge follows once it has had its effect. */
void bpsr_boarding_post(struct bpsr_calls *calls, struct bpsr_mail *mail,
                        void (*deliver)(struct bpsr_mail *mail));

/* Once the job has closed: returns when no other thread needs the reactors. */
void bpsr_boarding_await_vacancy(const struct bpsr_calls *calls);

/* ---- On core 0 ---- */

/* False if the mail is held, to be delivered again. */
bool bpsr_boarding_admit(struct bpsr_calls *calls, struct bpsr_mail *mail);
void bpsr_boarding_discharge(struct bpsr_calls *calls);

/* A caller's operation is the engine's. Tells its table, if it has one. */
void bpsr_boarding_decline(const struct bpsr_op *op);

/* Hands a call that is resting to the engine, or has one that waits for its peers withdraw. */
void bpsr_boarding_evict(struct bpsr_calls *calls);

/* Logs the rank's last operations, as soon as the board is vacant. */
void bpsr_boarding_log(struct bpsr_calls *calls);

/* Adds the calls, and the delay that this rank has caused since the last report. */
void bpsr_boarding_report(struct bpsr_calls *calls, struct bpsr_report *report);

/* The job has failed, or this rank is leaving. */
void bpsr_boarding_close(struct bpsr_calls *calls);

#endif
