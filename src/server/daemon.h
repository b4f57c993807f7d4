/* A server as a process of its own. */
#ifndef BPSR_SERVER_DAEMON_H
#define BPSR_SERVER_DAEMON_H

#include "base/settings.h"

/* Serves one job and logs its failure, if any. Returns the exit status. Not on a reactor. */
int bpsr_server_run(const struct bpsr_settings *settings);

#endif
