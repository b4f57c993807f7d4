/* 128-bit identities, made by hashing. Any thread. */
#ifndef BPSR_BASE_ID_H
#define BPSR_BASE_ID_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct bpsr_id {
    uint64_t low, high;
};

static inline bool bpsr_id_equal(struct bpsr_id a, struct bpsr_id b) {
    return a.low == b.low && a.high == b.high;
}

struct bpsr_id bpsr_id_of_text(const char *text);

/* For comparing bytes within one machine. */
uint64_t bpsr_digest(const void *bytes, size_t length);

/* A new identity from an old one and more facts. The same on every machine. */
struct bpsr_id bpsr_id_with_number(struct bpsr_id id, uint64_t number);
struct bpsr_id bpsr_id_with_id(struct bpsr_id id, struct bpsr_id other);
struct bpsr_id bpsr_id_with_text(struct bpsr_id id, const char *text);

#endif
