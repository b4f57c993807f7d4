#include "findings.h"

#include <stdarg.h>

#include "base/program.h"
#include "base/text.h"

void *resize(void *array, size_t count, size_t item_bytes) {
    void *resized = reallocarray(array, count > 0 ? count : 1, item_bytes);
    if (resized == NULL) {
        fputs("bpsr-doctor: out of memory\n", stderr);
        exit(BPSR_EXIT_FAILED);
    }
    return resized;
}

struct finding *findings_add(struct findings *findings, enum level level, const char *check,
                             const char *format, ...) {
    findings->all = resize(findings->all, findings->count + 1, sizeof *findings->all);
    struct finding *finding = &findings->all[findings->count++];
    *finding = (struct finding){.level = level, .node = BPSR_NO_NODE, .peer = BPSR_NO_NODE};
    bpsr_text_copy(finding->check, sizeof finding->check, check);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(finding->text, sizeof finding->text, format, arguments);
    va_end(arguments);
    bpsr_text_tame(finding->text);
    return finding;
}

void finding_remedy(struct finding *finding, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(finding->remedy, sizeof finding->remedy, format, arguments);
    va_end(arguments);
    bpsr_text_tame(finding->remedy);
}

size_t findings_count(const struct findings *findings, enum level level) {
    size_t count = 0;
    for (size_t i = 0; i < findings->count; i++)
        count += findings->all[i].level == level;
    return count;
}

const char *level_name(enum level level) {
    static const char *const names[] = {"ok", "note", "warning", "problem"};
    return names[level];
}
