#include "scale.h"

#include <inttypes.h>

#include "scenario.h"

enum {
    COUNT = 512 * 1024
};

static struct {
    int size, machines, started, finished;
    struct node *servers;
    int64_t received_bytes;
} job;

static int64_t received_by_servers(void) {
    int64_t bytes = 0;
    for (int i = 0; i < job.machines; i++)
        bytes += job.servers[i].process->received_bytes;
    return bytes;
}

static void check(int status) {
    if (status != 0)
        sim_fail("needless failure: %s", bpsr_error());
}

/* The last to come counts what the servers have received. */
static void meet(int *count, int sign) {
    if (++*count == job.size)
        job.received_bytes += sign * received_by_servers();
    while (*count < job.size)
        sim_sleep(50 * BPSR_MILLISECOND);
}

static void run_rank(void *argument) {
    const struct node *node = argument;
    bpsr_job *handle;
    bpsr_op *op;
    int32_t *tensor = sim_allocate(COUNT * sizeof *tensor);
    for (int i = 0; i < COUNT; i++)
        tensor[i] = node->rank + i % 1000;
    check(bpsr_init(&handle,
                    BPSR_CONFIG(.rank = node->rank, .size = job.size, .address = "10.0.0.1:9000",
                                .settings = node->settings, .ignore_environment = true)));
    meet(&job.started, -1);
    check(bpsr_push_pull(handle, tensor, tensor, COUNT, BPSR_INT32, BPSR_SUM, NULL, &op));
    check(bpsr_wait(op));
    for (int i = 0; i < COUNT; i++) {
        if (tensor[i] != job.size * (job.size - 1) / 2 + job.size * (i % 1000))
            sim_fail("wrong result at element %d", i);
    }
    sim_free(tensor);
    meet(&job.finished, 1);
    check(bpsr_shutdown(handle));
}

static void run_server(void *argument) {
    struct node *node = argument;
    struct bpsr_settings settings;
    struct bpsr_fault fault;
    if (bpsr_settings_load(&settings, NULL, node->settings, &fault) != 0 ||
        bpsr_server_run(&settings, NULL) != 0)
        sim_fail("needless failure of a server");
}

void scale_run(int machines, int size) {
    struct node *nodes = sim_allocate((size_t)(size + machines) * sizeof *nodes);
    job = (__typeof__(job)){.size = size, .machines = machines, .servers = nodes + size};
    for (int i = 0; i < size + machines; i++) {
        struct node *node = &nodes[i];
        char name[24];
        node->rank = i;
        layout_protect(node, OPEN);
        layout_set(node, "BPSR_CORES=1");
        layout_set(node, "DMLC_NUM_SERVER=%d", machines);
        if (i >= size)
            layout_set(node, "DMLC_PS_ROOT_URI=10.0.0.1:9000");
        snprintf(name, sizeof name, i < size ? "rank %d" : "server %d", i < size ? i : i - size);
        node->process = sim_spawn(name, i < size ? i * machines / size : machines + i - size, 0,
                                  i < size ? run_rank : run_server, node);
    }
    if (!sim_run(sim_now_ns() + PATIENCE_NS))
        sim_fail("hang: the job hasn't ended");
    int64_t most_accepted = 0, most_bytes = 0, tensor_bytes = COUNT * sizeof(int32_t);
    for (int i = 0; i < machines; i++) {
        most_accepted = bpsr_max(most_accepted, job.servers[i].process->accepted);
        most_bytes = bpsr_max(most_bytes, job.servers[i].process->most_held_bytes);
    }
    if (machines < 1 || most_accepted != machines)
        sim_fail("a server accepted %" PRId64 " connections from %d machines", most_accepted,
                 machines);
    printf("%d ranks on %d machines; for each server: %" PRId64 " connections, %" PRId64
           " control bytes in beside %" PRId64 " of data, %.1f MiB at most\n",
           size, machines, most_accepted, job.received_bytes / machines - tensor_bytes,
           tensor_bytes, (double)most_bytes / BPSR_MIB);
}
