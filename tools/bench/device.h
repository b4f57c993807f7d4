/* The GPU of --device cuda. Failures end the process. */
#ifndef BPSR_BENCH_DEVICE_H
#define BPSR_BENCH_DEVICE_H

#include "bench.h"

/* Sets bench->device to the local rank's GPU. Ranks share them if there are too few. */
void device_open(struct bench *bench);
void device_close(struct bench *bench);

unsigned char *device_allocate(const struct bench *bench, size_t bytes);
void device_free(const struct bench *bench, void *memory);

/* Each has ended when it returns, so that none of it falls in a timed part. */
void device_write(const struct bench *bench, void *to, const void *from, size_t bytes);
void device_read(const struct bench *bench, void *to, const void *from, size_t bytes);

#endif
