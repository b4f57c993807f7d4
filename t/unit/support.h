/* What the unit tests share: checks for any thread, seeded random values, and reactors. */
#ifndef BPSR_TEST_SUPPORT_H
#define BPSR_TEST_SUPPORT_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "reactor/reactor.h"

/* Long enough for a loaded machine under a sanitizer; a passing test never waits for it. */
#define PATIENCE_MS 30000

#define STRINGS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* cmocka's assertions jump to the main thread's stack, so other threads must use these. */
#define REQUIRE(condition) ((condition) ? (void)0 : give_up(__FILE__, __LINE__, "%s", #condition))
#define REQUIRE_STATUS(call, status) require_status(call, status, __FILE__, __LINE__)
#define REQUIRE_OK(call) REQUIRE_STATUS(call, BPSR_OK)
#define REQUIRE_WITHIN(value, least, most) require_within(value, least, most, __FILE__, __LINE__)

/* A * in facts stands for any wording without a digit, and so without another rank or value. */
#define REQUIRE_MENTION(text, facts) require_mention(text, facts, __FILE__, __LINE__)

_Noreturn void give_up(const char *file, int line, const char *format, ...) BPSR_PRINTF(3, 4);
void require_mention(const char *text, const char *facts, const char *file, int line);

static inline void require_status(int status, int expected, const char *file, int line) {
    if (status != expected)
        give_up(file, line, "the status is %d, not %d (%s)", status, expected, bpsr_error());
}

static inline void require_within(double value, double least, double most, const char *file,
                                  int line) {
    if (!(value >= least && value <= most))
        give_up(file, line, "%g is not between %g and %g", value, least, most);
}

/* For long loops over memory that no other thread has, which ThreadSanitizer makes crawl. */
#define UNSHARED __attribute__((no_sanitize("thread")))

struct random {
    uint64_t state;
};

/* The same values on every run, unless TEST_SEED is set. */
struct random random_stream(uint64_t stream);
uint64_t random_next(struct random *random);
uint32_t random_below(struct random *random, uint32_t bound);
void random_fill(struct random *random, void *bytes, size_t length);
void random_order(struct random *random, uint32_t *order, uint32_t count);

void add_words(uint32_t *sum, const uint32_t *part, size_t count);

/* Zeroed, and never NULL. */
void *allocate(size_t bytes);
void sleep_ms(int milliseconds);
void await(struct bpsr_gate *gate);

/* Entries of a folder such as /proc/self/fd. */
int count_entries(const char *path);

/* Runs body with each number below count, on a thread each, and waits for them all. */
void in_threads(uint32_t count, void (*body)(void *context, uint32_t number), void *context);

/* Two entries for a table of tests. The test gets its back end from backend_of. */
extern enum bpsr_io_choice backends[2];
/* clang-format off */
#define ON_BOTH_BACKENDS(test)                                   \
    {#test " (uring)", test, NULL, NULL, &backends[0]},          \
    {#test " (libevent)", test, NULL, NULL, &backends[1]}
/* clang-format on */

/* Skips the test if the back end is unavailable. */
enum bpsr_io_choice backend_of(void **state);
struct bpsr_reactor *start_reactor(void **state, uint32_t core_count);
void stop_reactor(struct bpsr_reactor *reactor);

/* Runs function on core's thread, and waits for it to return. */
void run_on(struct bpsr_core *core, void (*function)(void *context), void *context);

#endif
