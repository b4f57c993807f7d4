/* Writes the cores' counters as JSON. */
#include "reactor/reactor.h"

#include <errno.h>
#include <unistd.h>

#include "base/json.h"
#include "reactor/output.h"
#include "reactor/random.h"

static json_t *json_of_cores(const struct bpsr_reactor *reactor) {
    json_t *document = json_object(), *cores = json_array();
    for (uint32_t i = 0; i < reactor->core_count; i++) {
        json_t *core = json_object();
        bpsr_json_set(&core, "io", json_string(reactor->cores[i].backend->name));
        bpsr_json_set_counters(&core, &reactor->cores[i].counters);
        bpsr_json_append(&cores, core);
    }
    bpsr_json_set(&document, "cores", cores);
    return document;
}

static bool knows_run(const struct bpsr_reactor *reactor) {
    return !bpsr_id_equal(reactor->run, (struct bpsr_id){0, 0});
}

void bpsr_reactor_note_run(struct bpsr_reactor *reactor, struct bpsr_id job) {
    if (!knows_run(reactor))
        reactor->run = job;
}

void bpsr_reactor_write_counters(const struct bpsr_reactor *reactor, const char *directory,
                                 const char *role, uint32_t number, const struct bpsr_log *log) {
    if (directory[0] == '\0')
        return;
    char path[PATH_MAX + 64];
    snprintf(path, sizeof path, "%s/%s-%u.json", directory, role, number);
    /* A daemon that has served no job takes the folder from none, and at most a free place in it.
     */
    struct bpsr_id run = reactor->run;
    if (knows_run(reactor) || (access(path, F_OK) == 0 && bpsr_random(&run, sizeof run) == 0))
        snprintf(path, sizeof path, "%s/%s-%u.json",
                 bpsr_output_of_run(directory, "counters", run).path, role, number);
    FILE *file = fopen(path, "we");
    bool is_written = file != NULL && bpsr_json_print(file, json_of_cores(reactor), JSON_INDENT(2));
    if (file == NULL || fclose(file) != 0 || !is_written)
        bpsr_log(log, BPSR_LOG_WARNING, "can't write %s: %s; check BPSR_COUNTERS_DIR", path,
                 bpsr_errno_text(errno));
}
