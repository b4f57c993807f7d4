/* A server as a process of its own. */
#ifndef BPSR_SERVER_DAEMON_H
#define BPSR_SERVER_DAEMON_H

#include "base/settings.h"
#include "reactor/mailbox.h"

/* The way to tell a running server to drain. Zero it first. */
struct bpsr_drain {
    atomic_bool is_asked;
    _Atomic(struct bpsr_core *) core; /* NULL unless the server is running, and hasn't been told. */
    struct bpsr_mail mail;
    struct daemon *daemon;
};

/* Has its jobs take the server's share and records elsewhere, after which bpsr_server_run returns
 * success. Safe in a signal handler of that function's thread, and may be called again. */
void bpsr_server_drain(struct bpsr_drain *drain);

/* Serves until it ends, and logs its failure. Returns the exit status. drain may be NULL.
 * Not on a reactor. */
int bpsr_server_run(const struct bpsr_settings *settings, struct bpsr_drain *drain);

#endif
