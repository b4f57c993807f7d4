/* Values as people type them. Each takes trimmed text and returns false if it can't be read.
 * None depends on the host program's locale. */
#ifndef BPSR_BASE_PARSE_H
#define BPSR_BASE_PARSE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Copies text without surrounding white space or one pair of quotes. False if it doesn't fit. */
bool bpsr_parse_trim(const char *text, char *out, size_t capacity);

/* Decimal, with an optional sign. */
bool bpsr_parse_integer(const char *text, int64_t *value);

/* "4", "-0.01", ".5" or "1e-2": decimal and finite. With rest, text may go on, and *rest is where.
 */
bool bpsr_parse_real(const char *text, double *value, const char **rest);

/* 1, true, yes, on and their opposites, in any case. Any other whole number is true. */
bool bpsr_parse_boolean(const char *text, int64_t *value);

/* "4096", "64K", "4 MiB", "2.5G". Every suffix is a power of 1024. */
bool bpsr_parse_bytes(const char *text, int64_t *bytes);

/* Seconds, or a number with ms, s, m, min or h. */
bool bpsr_parse_duration(const char *text, int64_t *nanoseconds);

/* "host", "host:port", "[v6]:port" or a bare IPv6 address, after an optional "tcp://".
 * Leaves *port alone if there is none. */
bool bpsr_parse_endpoint(const char *text, char *host, size_t capacity, int64_t *port);

/* Takes the next name from a list with commas or spaces. False at its end. */
bool bpsr_parse_next_name(const char **list, char *name, size_t capacity);

enum {
    BPSR_MAX_CPUS = 8192 /* Linux's own limit. */
};

struct bpsr_cpu_list {
    int count;
    uint16_t cpus[BPSR_MAX_CPUS];
};

/* "6,0-3": at least one CPU, in the order given. After a failure the count is 0. */
bool bpsr_parse_cpus(const char *text, struct bpsr_cpu_list *list);

#endif
