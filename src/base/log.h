/* One-line messages on standard error. Any thread; a reactor never waits for one (spool.h). */
#ifndef BPSR_BASE_LOG_H
#define BPSR_BASE_LOG_H

#include <stdbool.h>

#include "base/error.h"

/* The order of BYTEPS_LOG_LEVEL's choices. Notices are shown at the default level, "warning". */
enum bpsr_log_level {
    BPSR_LOG_TRACE,
    BPSR_LOG_DEBUG,
    BPSR_LOG_INFO,
    BPSR_LOG_WARNING,
    BPSR_LOG_ERROR,
    BPSR_LOG_FATAL,
    BPSR_LOG_NOTICE,
};

struct bpsr_log {
    const char *source; /* Such as "bpsr", or the program's name. It outlives the log. */
    enum bpsr_log_level least;
    bool show_time;
};

struct bpsr_settings;
struct bpsr_log bpsr_log_for(const struct bpsr_settings *settings, const char *source);

void bpsr_log(const struct bpsr_log *log, enum bpsr_log_level level, const char *format, ...)
    BPSR_PRINTF(3, 4);

#endif
