/* The library's own threads. Any thread. */
#ifndef BPSR_BASE_THREAD_H
#define BPSR_BASE_THREAD_H

#include <pthread.h>

/* Starts a thread that takes none of the process's signals. Returns 0 or an errno value. */
int bpsr_thread_start(pthread_t *thread, void *(*run)(void *argument), void *argument);

#endif
