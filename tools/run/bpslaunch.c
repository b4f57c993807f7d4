/* Plans one machine's part of a job from DMLC_ROLE, as BytePS's bpslaunch does. */
#include "plan.h"

#include <string.h>

#include "base/util.h"
#include "gpus.h"
#include "support.h"

static bool is_one_machine(const struct bpsr_settings *settings) {
    return settings->machine_count == 1 && !settings->force_distributed;
}

/* The first words are BytePS's, for those who search their logs for them. */
static _Noreturn void refuse_missing(const struct bpsr_program *program, const char *variable,
                                     const char *meaning) {
    bpsr_program_refuse(program, "The env %s is missing; set it to %s", variable, meaning);
}

static void check_variables(const struct bpsr_program *program,
                            const struct bpsr_settings *settings) {
    if (settings->role == BPSR_UNSET)
        refuse_missing(program, "DMLC_ROLE", "worker, server or scheduler");
    bool worker = settings->role == BPSR_ROLE_WORKER;
    if (worker && settings->machine_count == BPSR_UNSET)
        refuse_missing(program, "DMLC_NUM_WORKER", "the number of worker machines");
    bool meets_at_rank_0 = worker && settings->master_host[0] != '\0' &&
                           settings->machine_id != BPSR_UNSET && !settings->force_distributed;
    if (settings->root_host[0] == '\0' && !is_one_machine(settings) && !meets_at_rank_0)
        refuse_missing(program, "DMLC_PS_ROOT_URI", "the scheduler's host");
}

/* BytePS gave every command to a shell. Keep what people did with that, but not the lost quotes. */
static void add_user_command(struct command *command, char *const *words, bool under_gdb) {
    const char *first = words[0], *extension = strrchr(first, '.');
    if (is_runnable(first)) {
        /* A program's own name may hold any character. */
    } else if (words[1] == NULL && strpbrk(first, " \t\n;&|<>()$`\\\"'*?~") != NULL) {
        command_add(command, "/bin/sh");
        command_add(command, "-c");
    } else if (first[strcspn(first, "=/")] == '=') {
        command_add(command, "env");
    } else if (under_gdb && extension != NULL && strcmp(extension, ".py") == 0) {
        command_add(command, "python3");
    }
    command_add_all(command, words);
}

static void add_ranks(struct plan *plan, const struct bpsr_settings *settings) {
    struct random_text launch_id = random_text(), token = random_text();
    export_text("BPSR_LAUNCH_ID", launch_id.text);
    /* No other machine could learn a token that was invented here. */
    if (is_one_machine(settings) && settings->token[0] == '\0')
        export_text("BPSR_TOKEN", token.text);
    if (settings->machine_count == 1 && settings->machine_id == BPSR_UNSET)
        export_number("DMLC_WORKER_ID", 0);

    int local_size = (int)bpsr_max(count_gpus(), 1);
    for (int rank = 0; rank < local_size; rank++) {
        struct child_plan *child = plan_add_rank(plan, rank);
        snprintf(child->name, sizeof child->name, "local rank %d", rank);
        plan_give_variable(child, "BYTEPS_LOCAL_RANK", rank);
        plan_give_variable(child, "BYTEPS_LOCAL_SIZE", local_size);
    }
}

void plan_bpslaunch(struct plan *plan, const struct bpsr_program *program,
                    const struct bpsr_settings *settings, char *const *words) {
    static const char *const roles[] = {"worker", "server", "scheduler"};
    check_variables(program, settings);
    if (settings->role == BPSR_ROLE_WORKER && words[0] == NULL)
        bpsr_program_refuse(program, "a worker needs a command, such as: %s python3 train.py",
                            program->name);
    printf("BytePS launching %s\n", roles[settings->role]);
    fflush(stdout);

    plan->prefixes = false;
    plan->announces_exits = true;
    export_number("PYTHONUNBUFFERED", 1);
    if (getenv("UCX_HANDLE_ERRORS") == NULL)
        export_text("UCX_HANDLE_ERRORS", "none");
    if (settings->role == BPSR_ROLE_WORKER) {
        add_user_command(&plan->rank_command, words, plan->under_gdb);
        add_ranks(plan, settings);
    } else if (is_one_machine(settings)) {
        fprintf(stderr,
                "%s: a job with one worker machine needs no %s; to use one anyway, set "
                "BYTEPS_FORCE_DISTRIBUTED=1 for every role\n",
                program->name, roles[settings->role]);
    } else if (settings->role == BPSR_ROLE_SERVER) {
        struct child_plan *child = plan_add_server(plan, 0);
        snprintf(child->name, sizeof child->name, "the server");
    } else {
        plan_add_scheduler(plan);
    }
}
