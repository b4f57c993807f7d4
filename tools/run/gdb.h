/* Running a command under gdb, for BYTEPS_ENABLE_GDB. */
#ifndef BPSR_RUN_GDB_H
#define BPSR_RUN_GDB_H

#include "command.h"

/* A command that runs the given one, and exits with its status. If any process of it crashes,
 * it prints a backtrace and exits with 128 plus the signal. Call it just before exec: it leaves a
 * descriptor open for gdb. */
struct command gdb_wrap(const struct command *command);

#endif
