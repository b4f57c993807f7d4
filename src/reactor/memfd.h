/* Memory that the processes of one machine share. It is a sealed memfd, so it needs no path,
 * vanishes with the last process that has it, and can't be shrunk under a reader. Any thread. */
#ifndef BPSR_REACTOR_MEMFD_H
#define BPSR_REACTOR_MEMFD_H

#include <stddef.h>

/* A descriptor for so many zeros, or -errno. Pages become resident as they are touched. */
int bpsr_memfd_create(size_t bytes);
void bpsr_memfd_close(int fd);

/* NULL with errno set, also if a peer has sent a file of another kind or size. */
void *bpsr_memfd_map(int fd, size_t bytes, int protection);
void bpsr_memfd_unmap(const void *memory, size_t bytes);

#endif
