/* The clock, and calls that end the launcher if they fail. Its children never outlive it. */
#ifndef BPSR_RUN_SUPPORT_H
#define BPSR_RUN_SUPPORT_H

#include <stdint.h>

#include "base/error.h"

#define NEVER INT64_MAX

/* A shell's exit statuses. */
enum {
    EXIT_CANNOT_RUN = 126,
    EXIT_NOT_FOUND = 127,
    EXIT_SIGNAL_BASE = 128,
};

int64_t now_ns(void);

/* poll(2)'s timeout for a deadline, which may be NEVER. */
int milliseconds_until(int64_t deadline_ns);

/* "bpslaunch" when started under that name, else "bpsr-run". */
const char *launcher_name(void);

/* Prints "NAME: message" and exits. */
_Noreturn void die(int status, const char *format, ...) BPSR_PRINTF(2, 3);

/* Returns an allocation's result unless it is NULL. */
void *allocated(void *memory);

/* Fresh secret text: 128 random bits in hexadecimal. */
struct random_text {
    char text[33];
};
struct random_text random_text(void);

#endif
