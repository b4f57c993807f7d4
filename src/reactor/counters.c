/* Writes the cores' counters as JSON. */
#include "reactor/reactor.h"

#include <errno.h>
#include <inttypes.h>

static void print_core(FILE *file, const struct bpsr_core *core) {
    fprintf(file, "%s\n  {\"io\": \"%s\"", core->index > 0 ? "," : "", core->backend->name);
#define PRINT_COUNTER(name) fprintf(file, ", \"" #name "\": %" PRIu64, core->counters.name);
    BPSR_COUNTERS(PRINT_COUNTER)
#undef PRINT_COUNTER
    fputc('}', file);
}

void bpsr_reactor_write_counters(const struct bpsr_reactor *reactor, const char *directory,
                                 const char *role, uint32_t number, const struct bpsr_log *log) {
    if (directory[0] == '\0')
        return;
    char path[BPSR_PATH_BYTES + 64];
    snprintf(path, sizeof path, "%s/%s-%u.json", directory, role, number);
    FILE *file = fopen(path, "we");
    if (file != NULL) {
        fputs("{\"cores\": [", file);
        for (uint32_t i = 0; i < reactor->core_count; i++)
            print_core(file, &reactor->cores[i]);
        fputs("\n]}\n", file);
    }
    if (file == NULL || fclose(file) != 0)
        bpsr_log(log, BPSR_LOG_WARNING, "can't write %s: %s; check BPSR_COUNTERS_DIR", path,
                 bpsr_errno_text(errno));
}
