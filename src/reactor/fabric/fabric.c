/* Ports and their circuits: posting, completions, and when to look for them. */
#ifdef BPSR_HAS_RDMA

#include "reactor/fabric/fabric.h"

#include <stdlib.h>
#include <string.h>

#include "base/text.h"
#include "reactor/fabric/adapter.h"
#include "reactor/random.h"

enum {
    RECEIVES = 16,
    PORT_SENDS = 32,
    CIRCUIT_SENDS = 8, /* So that one slow peer doesn't take them all. */
    COMPLETIONS_PER_READ = 16,
    READS_PER_TURN = 8,
};

#define SHORTEST_POLL_NS (10 * BPSR_MICROSECOND)
#define PRESSED_POLL_NS BPSR_MILLISECOND
#define LONGEST_POLL_NS (100 * BPSR_MILLISECOND)
#define STALL_NS (2 * BPSR_SECOND)

/* Once one of its circuits has closed, a port takes no new ones. A send to a peer that has gone may
 * never complete, and EFA loses its count of messages if only one end forgets an address, so
 * closing the whole endpoint is the only way to get everything back. */
struct bpsr_port {
    struct bpsr_core *core;
    struct bpsr_port *next; /* Among those of the core that take new circuits. */
    struct bpsr_address near;
    struct bpsr_adapter adapter;

    struct bpsr_map circuits;
    struct bpsr_list waiting; /* Circuits that want a buffer, or have a message to post. */
    struct bpsr_circuit *last_to_close;

    struct bpsr_list spare, sending, unposted_receives;
    uint32_t sends, urgent_sends; /* Of circuits that are open. */
    bool can_grow;

    int64_t active_ns;
    int64_t stalled_ns; /* Since then sends have been out, and none has completed. */
    struct bpsr_io readable;
    struct bpsr_timer poll;
};

static struct bpsr_message *message_of(struct bpsr_list *node) {
    return BPSR_CONTAINER(node, struct bpsr_message, node);
}

/* libfabric's errors are errno's, and more. */
static void fail(struct bpsr_circuit *circuit, int error) {
    if (bpsr_shortage(error) != NULL) {
        circuit->handler->failed(circuit, bpsr_shortage(error));
        return;
    }
    struct bpsr_fault fault;
    bpsr_fail_because(&fault, BPSR_CAUSE_NETWORK, "RDMA to it failed (%s)",
                      bpsr_libfabric()->strerror(error));
    bpsr_fault_add_guess(&fault, "it has probably died");
    circuit->handler->failed(circuit, &fault);
}

static void poll_due(struct bpsr_timer *timer);

/* Never in this turn: receiving and sending would feed each other, and starve mail and timers. */
static void serve_soon(struct bpsr_port *port) {
    bpsr_timer_start(port->core, &port->poll, 0, poll_due);
    bpsr_core_stay_awake(port->core);
}

void bpsr_circuit_stir(struct bpsr_circuit *circuit) {
    struct bpsr_port *port = circuit->port;
    port->active_ns = port->core->now_ns;
    if (port->adapter.card.polls)
        serve_soon(port);
}

/* ---- Sending ---- */

static void wait_in_line(struct bpsr_circuit *circuit) {
    if (bpsr_list_empty(&circuit->waiting))
        bpsr_list_append(&circuit->port->waiting, &circuit->waiting);
}

/* Buffers that a closed circuit has left with the provider don't count against the others. */
static bool has_spare(struct bpsr_port *port) {
    struct bpsr_fault fault;
    if (port->sends < PORT_SENDS && bpsr_list_empty(&port->spare) && port->can_grow) {
        struct bpsr_message *message = bpsr_adapter_add_message(&port->adapter, false, &fault);
        port->can_grow = message != NULL;
        if (message != NULL)
            bpsr_list_append(&port->spare, &message->node);
        else
            bpsr_log(&port->core->reactor->log, BPSR_LOG_WARNING, "RDMA may be slow, since %s",
                     fault.text);
    }
    return port->sends < PORT_SENDS && !bpsr_list_empty(&port->spare);
}

static bool may_send(struct bpsr_circuit *circuit) {
    return circuit->unposted == NULL && circuit->sends < CIRCUIT_SENDS && has_spare(circuit->port);
}

/* The one that was used last, which is likeliest to be in the cache. */
uint8_t *bpsr_circuit_buffer(struct bpsr_circuit *circuit) {
    if (may_send(circuit))
        return message_of(circuit->port->spare.previous)->bytes;
    wait_in_line(circuit);
    return NULL;
}

static ssize_t post_send(struct bpsr_circuit *circuit) {
    struct bpsr_message *message = circuit->unposted;
    ssize_t result = fi_send(circuit->port->adapter.endpoint, message->bytes, message->length,
                             fi_mr_desc(message->region), circuit->peer, &message->context);
    if (result == 0)
        circuit->unposted = NULL;
    return result;
}

void bpsr_circuit_send(struct bpsr_circuit *circuit, size_t bytes, bool urgent) {
    struct bpsr_port *port = circuit->port;
    struct bpsr_message *message = circuit->unposted = message_of(port->spare.previous);
    bpsr_list_remove(&message->node);
    bpsr_list_append(&port->sending, &message->node);
    message->sender = circuit;
    message->length = bytes;
    message->urgent = urgent;
    circuit->sends++;
    if (port->sends++ == 0)
        port->stalled_ns = port->core->now_ns;
    port->urgent_sends += urgent;
    if (urgent)
        port->active_ns = port->core->now_ns;
    /* A real error comes again on the next attempt, from where the handler may be called. */
    if (post_send(circuit) != 0)
        wait_in_line(circuit);
    serve_soon(port);
}

static void disown(struct bpsr_port *port, struct bpsr_message *message) {
    if (message->sender == NULL)
        return;
    message->sender->sends--;
    message->sender = NULL;
    port->sends--;
    port->urgent_sends -= message->urgent;
}

static void take_back(struct bpsr_port *port, struct bpsr_message *message) {
    disown(port, message);
    bpsr_list_remove(&message->node);
    bpsr_list_append(&port->spare, &message->node);
}

static void serve_waiting(struct bpsr_port *port) {
    struct bpsr_list line, passed_over;
    bpsr_list_take(&line, &port->waiting);
    bpsr_list_init(&passed_over);
    for (struct bpsr_list *node; (node = bpsr_list_pop(&line)) != NULL;) {
        struct bpsr_circuit *circuit = BPSR_CONTAINER(node, struct bpsr_circuit, waiting);
        ssize_t result = circuit->unposted != NULL ? post_send(circuit) : 0;
        if (result != 0 && result != -FI_EAGAIN)
            fail(circuit, (int)-result);
        else if (may_send(circuit))
            circuit->handler->ready(circuit);
        else
            bpsr_list_append(&passed_over, node);
    }
    /* Those that were served and want more go behind the rest. */
    for (struct bpsr_list *node; (node = bpsr_list_pop(&port->waiting)) != NULL;)
        bpsr_list_append(&passed_over, node);
    bpsr_list_take(&port->waiting, &passed_over);
}

/* ---- Completions ---- */

static ssize_t post_receives(struct bpsr_port *port) {
    while (!bpsr_list_empty(&port->unposted_receives)) {
        struct bpsr_message *message = message_of(port->unposted_receives.next);
        ssize_t result =
            fi_recv(port->adapter.endpoint, message->bytes, port->adapter.card.message_bytes,
                    fi_mr_desc(message->region), FI_ADDR_UNSPEC, &message->context);
        if (result != 0)
            return result == -FI_EAGAIN ? 0 : result;
        bpsr_list_remove(&message->node);
    }
    return 0;
}

static void deliver(struct bpsr_port *port, const struct bpsr_message *message, size_t bytes) {
    struct bpsr_id key;
    memcpy(&key, message->bytes, sizeof key);
    struct bpsr_map_node *node = bytes >= sizeof key ? bpsr_map_find(&port->circuits, key) : NULL;
    if (node == NULL)
        return; /* A stranger's, or one for a circuit that has closed. */
    struct bpsr_circuit *circuit = BPSR_CONTAINER(node, struct bpsr_circuit, node);
    circuit->handler->arrived(circuit, message->bytes, bytes);
}

static void complete(struct bpsr_port *port, void *context, size_t bytes) {
    struct bpsr_message *message = BPSR_CONTAINER(context, struct bpsr_message, context);
    if (message->is_for_receiving) {
        deliver(port, message, bytes);
        bpsr_list_append(&port->unposted_receives, &message->node);
        return;
    }
    if (message->urgent)
        port->active_ns = port->core->now_ns;
    port->stalled_ns = port->core->now_ns;
    if (message->sender != NULL)
        message->sender->has_delivered = true;
    take_back(port, message);
}

/* Nothing says whose message a failed receive held. Its circuit will notice the gap. */
static void complete_failure(struct bpsr_port *port) {
    struct fi_cq_err_entry entry = {0};
    if (fi_cq_readerr(port->adapter.queue, &entry, 0) != 1)
        return;
    const char *error = bpsr_libfabric()->strerror(abs(entry.err));
    bpsr_log(&port->core->reactor->log, BPSR_LOG_INFO, "a message on the fabric failed: %s (%d)",
             error, entry.prov_errno);
    /* Providers also report failures of their own messages, with contexts of their own. */
    struct bpsr_message *message = port->adapter.newest;
    while (message != NULL && entry.op_context != &message->context)
        message = message->older;
    if (message == NULL)
        return;
    struct bpsr_circuit *sender = message->sender;
    if (!message->is_for_receiving || bpsr_list_empty(&message->node))
        complete(port, &message->context, 0);
    if (sender != NULL)
        fail(sender, abs(entry.err));
}

/* Gives 0 if there may be more, -FI_EAGAIN if there are none, or why the port is broken. */
static ssize_t read_completions(struct bpsr_port *port) {
    struct fi_cq_msg_entry entries[COMPLETIONS_PER_READ];
    ssize_t count = fi_cq_read(port->adapter.queue, entries, COMPLETIONS_PER_READ);
    if (count == -FI_EAVAIL)
        complete_failure(port);
    for (ssize_t i = 0; i < count; i++)
        complete(port, entries[i].op_context, entries[i].len);
    ssize_t result = post_receives(port);
    return result != 0 || count > 0 || count == -FI_EAVAIL ? result : count;
}

static void fail_all(struct bpsr_port *port, int error) {
    struct bpsr_map *circuits = &port->circuits;
    for (size_t bucket = 0; bucket <= circuits->mask; bucket++) {
        for (struct bpsr_map_node *node = circuits->buckets[bucket], *next; node != NULL;
             node = next) {
            struct bpsr_circuit *circuit = BPSR_CONTAINER(node, struct bpsr_circuit, node);
            next = node->next;
            fail(circuit, error);
        }
    }
}

/* A stall is usually a peer's, and for the heartbeats to judge. */
static void look_for_shortage(struct bpsr_port *port) {
    if (port->sends == 0 || port->core->now_ns - port->stalled_ns < STALL_NS)
        return;
    port->stalled_ns = port->core->now_ns;
    bool is_connecting = false;
    BPSR_LIST_EACH (node, &port->sending) {
        const struct bpsr_circuit *sender = message_of(node)->sender;
        is_connecting |= sender != NULL && !sender->has_delivered;
    }
    int shortage = bpsr_adapter_shortage(is_connecting);
    if (shortage != 0)
        fail_all(port, shortage);
}

/* Polling slows down in proportion to the time for which nothing has happened. A wait descriptor
 * needs it too while a send is out, since some providers connect or resend only when polled. */
static void rest(struct bpsr_port *port) {
    struct bpsr_adapter *adapter = &port->adapter;
    struct fid *queue = &adapter->queue->fid;
    int refusal = adapter->card.polls ? 0 : fi_trywait(adapter->fabric, &queue, 1);
    if (adapter->card.polls ? port->core->polls_left > 0 : refusal == -FI_EAGAIN) {
        serve_soon(port);
        return;
    }
    if (!adapter->card.polls && !bpsr_io_busy(&port->readable))
        bpsr_io_submit(port->core, &port->readable);
    int64_t delay_ns = bpsr_clamp((port->core->now_ns - port->active_ns) / 4,
                                  adapter->card.polls ? SHORTEST_POLL_NS : PRESSED_POLL_NS,
                                  port->urgent_sends > 0 ? PRESSED_POLL_NS : LONGEST_POLL_NS);
    if (adapter->card.polls || refusal != 0 || port->sends > 0 ||
        !bpsr_list_empty(&port->unposted_receives))
        bpsr_timer_start(port->core, &port->poll, delay_ns, poll_due);
}

static void serve(struct bpsr_port *port) {
    bpsr_timer_stop(port->core, &port->poll);
    ssize_t result = 0;
    for (int i = 0; i < READS_PER_TURN && result == 0; i++)
        result = read_completions(port);
    if (result != 0 && result != -FI_EAGAIN)
        fail_all(port, (int)-result);
    look_for_shortage(port);
    serve_waiting(port);
    if (port->last_to_close != NULL || bpsr_timer_running(&port->poll))
        return;
    if (result == 0)
        serve_soon(port);
    else
        rest(port);
}

static void poll_due(struct bpsr_timer *timer) {
    serve(BPSR_CONTAINER(timer, struct bpsr_port, poll));
}

/* ---- Closing ---- */

static void destroy_port(struct bpsr_port *port) {
    bpsr_io_release(port->core, &port->readable);
    bpsr_adapter_close(&port->adapter);
    bpsr_map_destroy(&port->circuits, NULL);
    free(port);
}

static void report_closed(struct bpsr_task *task) {
    struct bpsr_circuit *circuit = BPSR_CONTAINER(task, struct bpsr_circuit, report);
    if (circuit->port != NULL && bpsr_io_busy(&circuit->port->readable))
        return;
    if (circuit->port != NULL)
        destroy_port(circuit->port);
    circuit->handler->closed(circuit);
}

static void became_readable(struct bpsr_io *io, int result) {
    (void)result;
    struct bpsr_port *port = BPSR_CONTAINER(io, struct bpsr_port, readable);
    if (port->last_to_close != NULL)
        bpsr_task_schedule(port->core, &port->last_to_close->report, report_closed);
    else
        serve(port);
}

static void withdraw(struct bpsr_port *port) {
    struct bpsr_port **place = &port->core->ports;
    while (*place != NULL && *place != port)
        place = &(*place)->next;
    if (*place != NULL)
        *place = port->next;
}

void bpsr_circuit_close(struct bpsr_circuit *circuit) {
    struct bpsr_port *port = circuit->port;
    withdraw(port);
    bpsr_map_remove(&port->circuits, &circuit->node);
    bpsr_list_remove(&circuit->waiting);
    if (circuit->unposted != NULL)
        take_back(port, circuit->unposted);
    BPSR_LIST_EACH (node, &port->sending) {
        if (message_of(node)->sender == circuit)
            disown(port, message_of(node));
    }
    bpsr_task_schedule(port->core, &circuit->report, report_closed);
    if (port->circuits.count > 0) {
        circuit->port = NULL;
        serve_soon(port);
        return;
    }
    port->last_to_close = circuit;
    bpsr_timer_stop(port->core, &port->poll);
    bpsr_io_cancel(port->core, &port->readable);
}

/* ---- Opening ---- */

/* With its first endpoint the provider shm, which EFA uses too, installs handlers that remove its
 * files. Until they are taken back, a SIGTERM that drains a server would cut that endpoint off, so
 * the first is one that nobody needs. */
int bpsr_fabric_find(struct bpsr_fabric_device *device, const char *wanted,
                     struct bpsr_fault *fault) {
    int status = bpsr_libfabric_find(device, wanted, fault);
    if (status == 0 &&
        (strcmp(device->provider, "shm") == 0 || strcmp(device->provider, "efa") == 0)) {
        struct bpsr_adapter first = {0};
        struct bpsr_fault comes_again;
        bpsr_adapter_open(&first, wanted, NULL, &comes_again);
        bpsr_adapter_close(&first);
    }
    return status;
}

static bool add_messages(struct bpsr_port *port, struct bpsr_fault *fault) {
    for (int i = 0; i <= RECEIVES; i++) {
        bool receives = i < RECEIVES;
        struct bpsr_message *message = bpsr_adapter_add_message(&port->adapter, receives, fault);
        if (message == NULL)
            return false;
        bpsr_list_append(receives ? &port->unposted_receives : &port->spare, &message->node);
    }
    return true;
}

static struct bpsr_port *open_port(struct bpsr_core *core, const char *wanted,
                                   const struct bpsr_address *near, struct bpsr_fault *fault) {
    struct bpsr_port *port = calloc(1, sizeof *port);
    if (port == NULL) {
        bpsr_fail(fault, BPSR_ERR_RESOURCE, "out of memory while opening the fabric");
        return NULL;
    }
    port->core = core;
    port->near = *near;
    port->can_grow = true;
    bpsr_map_init(&port->circuits);
    bpsr_list_init(&port->waiting);
    bpsr_list_init(&port->spare);
    bpsr_list_init(&port->sending);
    bpsr_list_init(&port->unposted_receives);
    struct bpsr_adapter *adapter = &port->adapter;
    if (bpsr_adapter_open(adapter, wanted, near, fault) != 0 || !add_messages(port, fault)) {
        destroy_port(port);
        return NULL;
    }
    post_receives(port); /* An error comes again in the next turn. */
    port->readable =
        (struct bpsr_io){.kind = BPSR_IO_READABLE, .fd = adapter->wait_fd, .done = became_readable};
    port->next = core->ports;
    bpsr_log(&core->reactor->log, BPSR_LOG_INFO, "reactor %u uses libfabric's %s on %s, and %s",
             core->index, adapter->card.provider, adapter->info->domain_attr->name,
             adapter->card.polls ? "polls it" : "waits on its descriptor");
    return core->ports = port;
}

int bpsr_circuit_open(struct bpsr_circuit *circuit, struct bpsr_core *core, const char *wanted,
                      const struct bpsr_address *near, const struct bpsr_circuit_handler *handler,
                      struct bpsr_fault *fault) {
    *circuit = (struct bpsr_circuit){.handler = handler};
    if (bpsr_random(&circuit->node.id, sizeof circuit->node.id) != 0)
        return bpsr_fail(fault, BPSR_ERR_RESOURCE, "this node's kernel gives no random numbers");
    char host[64];
    struct bpsr_address plain; /* Without its port, and not mapped into IPv6. */
    bpsr_address_host(near, host, sizeof host);
    bpsr_address_parse(&plain, host, 0);
    struct bpsr_port *port = core->ports;
    while (port != NULL && (port->near.length != plain.length ||
                            memcmp(&port->near.storage, &plain.storage, plain.length) != 0))
        port = port->next;
    if (port == NULL && (port = open_port(core, wanted, &plain, fault)) == NULL)
        return fault->status;
    circuit->port = port;
    circuit->card = port->adapter.card;
    circuit->card.key = circuit->node.id;
    bpsr_list_init(&circuit->waiting);
    bpsr_map_insert(&port->circuits, &circuit->node);
    port->active_ns = core->now_ns;
    serve_soon(port);
    return 0;
}

int bpsr_circuit_connect(struct bpsr_circuit *circuit, const struct bpsr_fabric_card *theirs,
                         struct bpsr_fault *fault) {
    serve_soon(circuit->port);
    return bpsr_adapter_add_peer(&circuit->port->adapter, theirs, &circuit->peer, fault);
}

#endif
