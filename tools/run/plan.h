/* What to start. Making a plan also puts the variables that all its children share into this
 * process's environment, and exits with a message if the job can't be set up. */
#ifndef BPSR_RUN_PLAN_H
#define BPSR_RUN_PLAN_H

#include "base/program.h"
#include "binding.h"
#include "command.h"

enum {
    MAX_OWN_VARIABLES = 8
};

struct child_plan {
    char name[32];   /* "rank 3", "server 1" or "the scheduler". */
    char prefix[32]; /* Goes before each line of its output. */
    int rank;        /* BPSR_UNSET for a daemon. */
    bool gets_stdin;
    const struct command *command;
    struct {
        const char *name;
        int value;
    } variables[MAX_OWN_VARIABLES];
    int variable_count;
    struct binding binding;
};

/* Starts zeroed. */
struct plan {
    struct child_plan *children; /* In the order of starting. */
    int child_count;
    struct command rank_command, server_command, scheduler_command;
    struct topology topology; /* Loaded if any child is bound. */
    bool prefixes;
    bool announces_exits; /* In the words of BytePS's launcher. */
    bool under_gdb;
    int64_t kill_after_ns; /* From asking the children to end until they are killed. */
};

/* bpsr-run -n: a whole job. server_count is BPSR_UNSET for one machine with no daemons. It gets a
 * fresh token unless the user has one. */
void plan_local_job(struct plan *plan, int rank_count, int server_count, bool has_token,
                    char *const *words);

/* bpslaunch: this machine's part of a job. It has no child if the job doesn't need this role. */
void plan_bpslaunch(struct plan *plan, const struct bpsr_program *program,
                    const struct bpsr_settings *settings, char *const *words);

/* After either planner: binds the children. Returns NULL, or why they get no cores of their own. */
const char *plan_affinity(struct plan *plan, const struct bpsr_settings *settings);

void plan_free(struct plan *plan);

/* For the two planners. A child's address lasts until the next child is added. */
struct child_plan *plan_add_rank(struct plan *plan, int rank);
struct child_plan *plan_add_server(struct plan *plan, int number);
struct child_plan *plan_add_scheduler(struct plan *plan);
void plan_give_variable(struct child_plan *child, const char *name, int value);

void export_text(const char *name, const char *value);
void export_number(const char *name, int value);

#endif
