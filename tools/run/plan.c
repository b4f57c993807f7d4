#include "plan.h"

#include "support.h"

static struct child_plan *add_child(struct plan *plan, const struct command *command) {
    plan->children =
        allocated(reallocarray(plan->children, plan->child_count + 1, sizeof *plan->children));
    struct child_plan *child = &plan->children[plan->child_count++];
    *child = (struct child_plan){.rank = BPSR_UNSET, .command = command};
    return child;
}

struct child_plan *plan_add_rank(struct plan *plan, int rank) {
    struct child_plan *child = add_child(plan, &plan->rank_command);
    child->rank = rank;
    child->gets_stdin = rank == 0;
    snprintf(child->name, sizeof child->name, "rank %d", rank);
    snprintf(child->prefix, sizeof child->prefix, "[%d] ", rank);
    return child;
}

struct child_plan *plan_add_server(struct plan *plan, int number) {
    if (plan->server_command.count == 0)
        command_add_sibling(&plan->server_command, "bpsr-server");
    struct child_plan *child = add_child(plan, &plan->server_command);
    snprintf(child->name, sizeof child->name, "server %d", number);
    snprintf(child->prefix, sizeof child->prefix, "[server %d] ", number);
    return child;
}

struct child_plan *plan_add_scheduler(struct plan *plan) {
    command_add_sibling(&plan->scheduler_command, "bpsr-sched");
    struct child_plan *child = add_child(plan, &plan->scheduler_command);
    snprintf(child->name, sizeof child->name, "the scheduler");
    snprintf(child->prefix, sizeof child->prefix, "[sched] ");
    return child;
}

void plan_give_variable(struct child_plan *child, const char *name, int value) {
    BPSR_ASSERT(child->variable_count < MAX_OWN_VARIABLES);
    child->variables[child->variable_count].name = name;
    child->variables[child->variable_count++].value = value;
}

void plan_free(struct plan *plan) {
    for (int i = 0; i < plan->child_count; i++)
        hwloc_bitmap_free(plan->children[i].binding.cpus);
    topology_free(&plan->topology);
    free(plan->children);
    command_free(&plan->rank_command);
    command_free(&plan->server_command);
    command_free(&plan->scheduler_command);
}

void export_text(const char *name, const char *value) {
    if (setenv(name, value, 1) != 0)
        die(BPSR_EXIT_FAILED, "out of memory");
}

void export_number(const char *name, int value) {
    char text[16];
    snprintf(text, sizeof text, "%d", value);
    export_text(name, text);
}
