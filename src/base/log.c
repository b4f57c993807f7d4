#include "base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "base/settings.h"
#include "base/spool.h"
#include "base/text.h"

struct bpsr_log bpsr_log_for(const struct bpsr_settings *settings, const char *source) {
    struct bpsr_log log = {source, (enum bpsr_log_level)settings->log_level,
                           !settings->log_hide_time};
    if (settings->ps_verbose > 0 && log.least > BPSR_LOG_INFO)
        log.least = BPSR_LOG_INFO;
    if (settings->ps_verbose > 1)
        log.least = BPSR_LOG_TRACE;
    return log;
}

/* In UTC, because looking up the local zone takes a lock and reads files. */
static void append_time(char *line, size_t capacity) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    long seconds = (long)(now.tv_sec % 86400);
    bpsr_text_append(line, capacity, "%02ld:%02ld:%02ld.%03ldZ ", seconds / 3600, seconds / 60 % 60,
                     seconds % 60, now.tv_nsec / 1000000);
}

void bpsr_log(const struct bpsr_log *log, enum bpsr_log_level level, const char *format, ...) {
    static const char *const labels[] = {
        "trace: ", "debug: ", "info: ", "warning: ", "error: ", "fatal: ", "",
    };
    if ((level == BPSR_LOG_NOTICE ? BPSR_LOG_WARNING : level) < log->least)
        return;
    char line[BPSR_SPOOL_LINE_BYTES] = "";
    if (log->show_time)
        append_time(line, sizeof line);
    bpsr_text_append(line, sizeof line, "%s: %s", log->source, labels[level]);
    size_t length = strlen(line);
    va_list arguments;
    va_start(arguments, format);
    bpsr_text_vformat(line + length, sizeof line - length, format, arguments);
    va_end(arguments);
    bpsr_text_tame(line);
    length = strlen(line);
    line[length++] = '\n';
    bpsr_spool_write(line, length);
}
