/* What the libFuzzer targets share. They run on the simulator's kernel, which checks for leaks and
 * keeps them from real files and sockets. */
#ifndef BPSR_T_FUZZ_FUZZ_H
#define BPSR_T_FUZZ_FUZZ_H

#include <string.h>

#include "../sim/kernel/kernel.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length);

#define FUZZ_CHECK(condition)                                                                      \
    ((condition) ? (void)0 : sim_fail("%s:%d: %s is false", __FILE__, __LINE__, #condition))

/* Past its end it gives zeros. */
struct input {
    const uint8_t *bytes;
    size_t length;
};

/* Moves up to length bytes out of input. */
static inline struct input take_bytes(struct input *input, size_t length) {
    struct input taken = {input->bytes, length < input->length ? length : input->length};
    if (taken.length > 0)
        *input = (struct input){input->bytes + taken.length, input->length - taken.length};
    return taken;
}

static inline uint8_t take_byte(struct input *input) {
    struct input taken = take_bytes(input, 1);
    return taken.length > 0 ? taken.bytes[0] : 0;
}

/* A small number takes one byte, and any other five. */
static inline uint32_t take_number(struct input *input) {
    uint32_t number = take_byte(input);
    struct input rest = take_bytes(input, number == UINT8_MAX ? sizeof number : 0);
    if (rest.length > 0)
        memcpy(&number, rest.bytes, rest.length);
    return number;
}

/* Reads are split only if split_odds isn't 0. FUZZ_VERBOSE in the environment shows the run. */
static inline void fuzz_begin(int split_odds) {
    struct sim_weather weather = {.scheduling_ns = 10,
                                  .latency_ns = 10,
                                  .bytes_per_microsecond = BPSR_GIB,
                                  .buffer_bytes = 4 * BPSR_MIB,
                                  .split_odds = split_odds};
    sim_begin(0, &weather, getenv("FUZZ_VERBOSE") != NULL);
}

static inline int fuzz_finish(void) {
    if (!sim_run(sim_now_ns() + 3600 * BPSR_SECOND))
        sim_fail("hang: a process is still there after an hour");
    sim_end();
    return 0;
}

/* For a target that is one function, which gets a struct input. */
static inline int fuzz_alone(void (*run)(void *input), const uint8_t *bytes, size_t length) {
    struct input input = {bytes, length};
    fuzz_begin(0);
    sim_spawn("fuzzer", 0, 0, run, &input);
    return fuzz_finish();
}

#endif
