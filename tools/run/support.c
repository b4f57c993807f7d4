#include "support.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "base/program.h"
#include "base/util.h"
#include "reactor/random.h"

int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * BPSR_SECOND + now.tv_nsec;
}

int milliseconds_until(int64_t deadline_ns) {
    if (deadline_ns == NEVER)
        return -1;
    int64_t left_ns = deadline_ns - now_ns();
    return (int)bpsr_clamp((left_ns + BPSR_MILLISECOND - 1) / BPSR_MILLISECOND, 0, INT32_MAX);
}

const char *launcher_name(void) {
    return strcmp(program_invocation_short_name, "bpslaunch") == 0 ? "bpslaunch" : "bpsr-run";
}

void die(int status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "%s: ", launcher_name());
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    exit(status);
}

void *allocated(void *memory) {
    if (memory == NULL)
        die(BPSR_EXIT_FAILED, "out of memory");
    return memory;
}

struct random_text random_text(void) {
    struct random_text result;
    unsigned char bits[sizeof result.text / 2];
    int outcome = bpsr_random(bits, sizeof bits);
    if (outcome != 0)
        die(BPSR_EXIT_FAILED, "the kernel gives no random numbers: %s", bpsr_errno_text(-outcome));
    for (size_t i = 0; i < sizeof bits; i++)
        snprintf(result.text + 2 * i, 3, "%02x", bits[i]);
    return result;
}
