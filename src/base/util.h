/* Small helpers that every folder uses. */
#ifndef BPSR_BASE_UTIL_H
#define BPSR_BASE_UTIL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define BPSR_CONTAINER(pointer, type, member) ((type *)((char *)(pointer)-offsetof(type, member)))
#define BPSR_COUNT(array) (sizeof(array) / sizeof((array)[0]))

#define BPSR_KIB ((int64_t)1 << 10)
#define BPSR_MIB ((int64_t)1 << 20)
#define BPSR_GIB ((int64_t)1 << 30)

#define BPSR_MICROSECOND ((int64_t)1000)
#define BPSR_MILLISECOND ((int64_t)1000000)
#define BPSR_SECOND ((int64_t)1000000000)

static inline bool bpsr_are_coprime(uint64_t a, uint64_t b) {
    while (b != 0) {
        uint64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a == 1;
}

/* For memory that will soon be written. */
static inline void bpsr_prefetch(const void *start, size_t bytes) {
    for (size_t offset = 0; offset < bytes; offset += 64)
        __builtin_prefetch((const char *)start + offset, 1);
}

static inline int64_t bpsr_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static inline int64_t bpsr_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static inline int64_t bpsr_clamp(int64_t value, int64_t low, int64_t high) {
    return bpsr_max(low, bpsr_min(value, high));
}

static inline double bpsr_seconds(int64_t nanoseconds) {
    return (double)nanoseconds / 1e9;
}

#endif
