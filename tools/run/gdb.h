/* Backtraces of crashes, for BYTEPS_ENABLE_GDB. */
#ifndef BPSR_RUN_GDB_H
#define BPSR_RUN_GDB_H

/* Call it just before exec. It returns in a new process, and this one stays behind to exit with
 * that one's status. If it or any descendant crashes, this one has gdb print a backtrace, and exits
 * with 128 plus the signal. */
void gdb_watch(void);

#endif
