/* Ports and their circuits: posting, completions, and when to look for them. */
#ifdef BPSR_HAS_RDMA

#include "reactor/fabric/fabric.h"

#include <rdma/fi_cm.h>
#include <stdlib.h>
#include <string.h>

#include "reactor/fabric/connections.h"
#include "reactor/random.h"

enum {
    LEAST_BUFFERS = BPSR_FABRIC_LEAST_WINDOW + 1, /* Of a circuit's. The one is for sending. */
    SHARED_BUFFERS = 64, /* In each direction, a port's circuits may have so many more in all. */
    COMPLETIONS_PER_READ = 16,
    READS_PER_TURN = 8,
};

#define SHORTEST_POLL_NS (10 * BPSR_MICROSECOND)
#define PRESSED_POLL_NS BPSR_MILLISECOND
#define LONGEST_POLL_NS (100 * BPSR_MILLISECOND)
#define STALL_NS (2 * BPSR_SECOND)

struct bpsr_port {
    struct bpsr_core *core;
    struct bpsr_port *next; /* Among those of the core that take new circuits. */
    struct bpsr_address near;
    struct bpsr_adapter adapter;

    struct bpsr_map keys;
    struct bpsr_list circuits;
    struct bpsr_list waiting; /* Circuits that want a buffer, or have a message to post. */
    struct bpsr_circuit *last_to_close;

    struct bpsr_list unposted_receives;
    struct bpsr_list retired;     /* Of closed circuits. The queue may still name them. */
    uint32_t sends, urgent_sends; /* Of circuits that are open. */
    bool said_slow, can_grow;

    int64_t active_ns;
    int64_t stalled_ns; /* Since then sends have been out, and none has completed. */
    struct bpsr_io readable;
    struct bpsr_timer poll;
};

static struct bpsr_message *message_of(struct bpsr_list *node) {
    return BPSR_CONTAINER(node, struct bpsr_message, node);
}

/* libfabric's errors are errno's, and more. Whatever is posted is cancelled when a peer hangs up.
 */
static void fail(struct bpsr_circuit *circuit, int error) {
    if (bpsr_shortage(error) != NULL) {
        circuit->handler->failed(circuit, bpsr_shortage(error));
        return;
    }
    struct bpsr_fault fault;
    if (error == FI_ECANCELED || error == FI_ECONNRESET || error == FI_ENOTCONN)
        bpsr_fail_because(&fault, BPSR_CAUSE_HUNG_UP, "its connection closed");
    else
        bpsr_fail_because(&fault, BPSR_CAUSE_NETWORK, "RDMA to it failed (%s)",
                          bpsr_libfabric()->strerror(error));
    bpsr_fault_add_guess(&fault, circuit->is_connected || fault.cause == BPSR_CAUSE_HUNG_UP
                                     ? "it has probably died"
                                     : "its device may be on another network");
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

/* ---- Buffers ---- */

static bool add_buffer(struct bpsr_circuit *circuit, bool for_receiving, struct bpsr_fault *fault) {
    struct bpsr_port *port = circuit->port;
    struct bpsr_message *message =
        bpsr_adapter_add_message(&port->adapter, circuit->card.message_bytes, for_receiving, fault);
    if (message == NULL)
        return false;
    message->circuit = circuit;
    bpsr_list_append(for_receiving ? &port->unposted_receives : &circuit->spare, &message->node);
    circuit->window += for_receiving;
    circuit->send_buffers += !for_receiving;
    return true;
}

static void say_slow(struct bpsr_port *port, const char *reason) {
    if (!port->said_slow)
        bpsr_log(&port->core->reactor->log, BPSR_LOG_WARNING, "RDMA may be slow, since %s", reason);
    port->said_slow = true;
}

/* For a circuit that has found its buffers too few. */
static bool grow(struct bpsr_circuit *circuit, bool for_receiving) {
    struct bpsr_port *port = circuit->port;
    struct bpsr_fault fault;
    int64_t most = bpsr_min(BPSR_FABRIC_LEAST_WINDOW + SHARED_BUFFERS / (int64_t)port->keys.count,
                            BPSR_FABRIC_MOST_WINDOW);
    if ((for_receiving ? circuit->window : circuit->send_buffers) >= most || !port->can_grow ||
        port->adapter.message_count >= BPSR_ADAPTER_MESSAGES)
        return false;
    if (!bpsr_adapter_can_spare(&port->adapter, circuit->card.message_bytes)) {
        say_slow(port, "ulimit -l leaves it few buffers");
        return false;
    }
    port->can_grow = add_buffer(circuit, for_receiving, &fault);
    if (!port->can_grow)
        say_slow(port, fault.text);
    return port->can_grow;
}

void bpsr_circuit_widen(struct bpsr_circuit *circuit) {
    if (grow(circuit, true))
        serve_soon(circuit->port);
}

static void retire(struct bpsr_port *port, struct bpsr_message *message) {
    bpsr_list_remove(&message->node);
    bpsr_list_append(&port->retired, &message->node);
}

/* ---- Sending ---- */

static void wait_in_line(struct bpsr_circuit *circuit) {
    if (bpsr_list_empty(&circuit->waiting))
        bpsr_list_append(&circuit->port->waiting, &circuit->waiting);
}

static bool may_send(struct bpsr_circuit *circuit) {
    return circuit->unposted == NULL && !bpsr_list_empty(&circuit->spare);
}

/* The one that was used last, which is likeliest to be in the cache. */
uint8_t *bpsr_circuit_buffer(struct bpsr_circuit *circuit) {
    if (may_send(circuit) || (circuit->unposted == NULL && grow(circuit, false)))
        return message_of(circuit->spare.previous)->bytes;
    wait_in_line(circuit);
    return NULL;
}

static ssize_t post_send(struct bpsr_circuit *circuit) {
    struct bpsr_message *message = circuit->unposted;
    if (!circuit->is_connected)
        return -FI_EAGAIN;
    ssize_t result = fi_send(circuit->endpoint, message->bytes, message->length,
                             fi_mr_desc(message->region), circuit->peer, &message->context);
    if (result == 0)
        circuit->unposted = NULL;
    return result;
}

void bpsr_circuit_send(struct bpsr_circuit *circuit, size_t bytes, bool urgent) {
    struct bpsr_port *port = circuit->port;
    struct bpsr_message *message = circuit->unposted = message_of(circuit->spare.previous);
    bpsr_list_remove(&message->node);
    message->is_sending = true;
    message->length = bytes;
    message->urgent = urgent;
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

static void stop_counting(struct bpsr_port *port, struct bpsr_message *message) {
    message->is_sending = false;
    port->sends--;
    port->urgent_sends -= message->urgent;
}

static void serve_waiting(struct bpsr_port *port) {
    struct bpsr_list line;
    bpsr_list_take(&line, &port->waiting);
    for (struct bpsr_list *node; (node = bpsr_list_pop(&line)) != NULL;) {
        struct bpsr_circuit *circuit = BPSR_CONTAINER(node, struct bpsr_circuit, waiting);
        ssize_t result = circuit->unposted != NULL ? post_send(circuit) : 0;
        if (result != 0 && result != -FI_EAGAIN)
            fail(circuit, (int)-result);
        else if (may_send(circuit))
            circuit->handler->ready(circuit);
        else
            wait_in_line(circuit);
    }
}

/* ---- Completions ---- */

static struct bpsr_circuit *find_circuit(const struct bpsr_port *port, struct bpsr_id key) {
    struct bpsr_map_node *node = bpsr_map_find(&port->keys, key);
    return node != NULL ? BPSR_CONTAINER(node, struct bpsr_circuit, node) : NULL;
}

static void fail_all(struct bpsr_port *port, int error) {
    BPSR_LIST_EACH_OF (struct bpsr_circuit, sibling, circuit, &port->circuits)
        fail(circuit, error);
}

static void post_receives(struct bpsr_port *port) {
    struct bpsr_list line;
    bpsr_list_take(&line, &port->unposted_receives);
    for (struct bpsr_list *node; (node = bpsr_list_pop(&line)) != NULL;) {
        struct bpsr_message *message = message_of(node);
        bool is_shared = !port->adapter.connects;
        struct fid_ep *endpoint = is_shared ? port->adapter.endpoint : message->circuit->endpoint;
        ssize_t result = endpoint == NULL ? -FI_EAGAIN
                                          : fi_recv(endpoint, message->bytes, message->capacity,
                                                    fi_mr_desc(message->region), FI_ADDR_UNSPEC,
                                                    &message->context);
        if (result != 0)
            bpsr_list_append(&port->unposted_receives, node);
        if (result != 0 && result != -FI_EAGAIN && is_shared)
            fail_all(port, (int)-result);
        else if (result != 0 && result != -FI_EAGAIN)
            fail(message->circuit, (int)-result);
    }
}

/* One without a circuit is a stranger's, or for one that has closed. */
static void deliver(struct bpsr_port *port, const struct bpsr_message *message, size_t bytes) {
    struct bpsr_id key;
    memcpy(&key, message->bytes, sizeof key);
    struct bpsr_circuit *circuit = bytes >= sizeof key ? find_circuit(port, key) : NULL;
    if (circuit != NULL)
        circuit->handler->arrived(circuit, message->bytes, bytes);
}

static void complete(struct bpsr_port *port, struct bpsr_message *message, size_t bytes) {
    if (!bpsr_list_empty(&message->node))
        return; /* It has been retired. */
    if (message->is_for_receiving) {
        bpsr_list_append(&port->unposted_receives, &message->node);
        deliver(port, message, bytes);
        return;
    }
    if (message->urgent)
        port->active_ns = port->core->now_ns;
    port->stalled_ns = port->core->now_ns;
    if (message->circuit == NULL) {
        retire(port, message);
        return;
    }
    message->circuit->has_delivered = true;
    stop_counting(port, message);
    bpsr_list_append(&message->circuit->spare, &message->node);
}

/* On a shared endpoint nothing says whose message a failed receive held. Its circuit will notice
 * the gap. */
static void complete_failure(struct bpsr_port *port) {
    struct fi_cq_err_entry entry = {0};
    if (fi_cq_readerr(port->adapter.queue, &entry, 0) != 1)
        return;
    int error = abs(entry.err);
    if (error != FI_ECANCELED)
        bpsr_log(&port->core->reactor->log, BPSR_LOG_INFO,
                 "a message on the fabric failed: %s (%d)", bpsr_libfabric()->strerror(error),
                 entry.prov_errno);
    /* Providers also report failures of their own messages, with contexts of their own. */
    BPSR_LIST_EACH_OF (struct bpsr_message, sibling, message, &port->adapter.messages) {
        if (entry.op_context != &message->context)
            continue;
        complete(port, message, 0);
        if (message->circuit != NULL && (port->adapter.connects || !message->is_for_receiving))
            fail(message->circuit, error);
        return;
    }
}

/* Gives 0 if there may be more, -FI_EAGAIN if there are none, or why the port is broken. */
static ssize_t read_completions(struct bpsr_port *port) {
    struct fi_cq_msg_entry entries[COMPLETIONS_PER_READ];
    ssize_t count = fi_cq_read(port->adapter.queue, entries, COMPLETIONS_PER_READ);
    if (count == -FI_EAVAIL)
        complete_failure(port);
    for (struct bpsr_list *node; count == -FI_EAGAIN && (node = bpsr_list_pop(&port->retired));)
        bpsr_adapter_drop_message(&port->adapter, message_of(node));
    for (ssize_t i = 0; i < count; i++)
        complete(port, BPSR_CONTAINER(entries[i].op_context, struct bpsr_message, context),
                 entries[i].len);
    post_receives(port);
    return count > 0 || count == -FI_EAVAIL ? 0 : count;
}

/* ---- Connecting ---- */

static void answer(struct bpsr_port *port, const struct bpsr_fabric_event *event) {
    struct bpsr_circuit *circuit = find_circuit(port, event->key);
    if (circuit == NULL || circuit->endpoint != NULL) {
        bpsr_fabric_refuse(&port->adapter, event->request);
        return;
    }
    int result = bpsr_fabric_prepare_answer(&port->adapter, event->request, &circuit->endpoint);
    if (result != 0) {
        struct bpsr_fault fault;
        bpsr_adapter_explain(&port->adapter, "open an endpoint", result, &fault);
        circuit->handler->failed(circuit, &fault);
        return;
    }
    post_receives(port);
    if (circuit->endpoint != NULL && (result = fi_accept(circuit->endpoint, NULL, 0)) != 0)
        fail(circuit, -result);
}

static void handle_event(struct bpsr_port *port, const struct bpsr_fabric_event *event) {
    if (event->kind == BPSR_FABRIC_REQUEST) {
        answer(port, event);
        return;
    }
    BPSR_LIST_EACH_OF (struct bpsr_circuit, sibling, circuit, &port->circuits) {
        if (circuit->endpoint == NULL || &circuit->endpoint->fid != event->subject)
            continue;
        if (event->kind == BPSR_FABRIC_CONNECTED)
            circuit->is_connected = true;
        else
            fail(circuit, event->error);
        return;
    }
}

static void read_events(struct bpsr_port *port) {
    struct bpsr_fabric_event event;
    for (int i = 0; i < READS_PER_TURN && bpsr_fabric_next_event(&port->adapter, &event); i++)
        handle_event(port, &event);
}

/* Its receives are posted before the next event is read, and so before the peer can send. */
static int dial(struct bpsr_circuit *circuit, const struct bpsr_fabric_card *theirs,
                struct bpsr_fault *fault) {
    struct bpsr_adapter *adapter = &circuit->port->adapter;
    int result = bpsr_fabric_prepare_dial(adapter, theirs->address, &circuit->endpoint);
    if (result == 0)
        result = fi_connect(circuit->endpoint, theirs->address, &theirs->key, sizeof theirs->key);
    if (result == 0)
        return 0;
    if (result == -FI_ENOMEM || bpsr_adapter_shortage(true) != 0)
        return bpsr_adapter_explain(adapter, "open an endpoint", result, fault);
    bpsr_fail_because(fault, BPSR_CAUSE_NETWORK, "RDMA to it failed (%s)",
                      bpsr_libfabric()->strerror(-result));
    bpsr_fault_add_guess(fault, "its device may be on another network");
    return fault->status;
}

int bpsr_circuit_connect(struct bpsr_circuit *circuit, const struct bpsr_fabric_card *theirs,
                         struct bpsr_fault *fault) {
    struct bpsr_adapter *adapter = &circuit->port->adapter;
    serve_soon(circuit->port);
    if (bpsr_adapter_check_peer(adapter, theirs, fault) != 0)
        return fault->status;
    if (!adapter->connects)
        return bpsr_adapter_add_peer(adapter, theirs, &circuit->peer, fault);
    bool dials = memcmp(&circuit->card.key, &theirs->key, sizeof theirs->key) < 0;
    return dials && circuit->endpoint == NULL ? dial(circuit, theirs, fault) : 0;
}

/* ---- Serving ---- */

/* A stall is usually a peer's, and for the heartbeats to judge. */
static void look_for_shortage(struct bpsr_port *port) {
    if (port->sends == 0 || port->core->now_ns - port->stalled_ns < STALL_NS)
        return;
    port->stalled_ns = port->core->now_ns;
    bool is_connecting = false;
    BPSR_LIST_EACH_OF (struct bpsr_circuit, sibling, circuit, &port->circuits)
        is_connecting |= !circuit->has_delivered;
    int shortage = bpsr_adapter_shortage(is_connecting);
    if (shortage != 0)
        fail_all(port, shortage);
}

/* Polling slows down in proportion to the time for which nothing has happened. A wait descriptor
 * needs it too while a send is out, since some providers connect or resend only when polled. */
static void rest(struct bpsr_port *port) {
    struct bpsr_adapter *adapter = &port->adapter;
    int refusal = adapter->card.polls ? 0 : bpsr_adapter_prepare_to_wait(adapter);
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
    if (port->adapter.connects)
        read_events(port);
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
    struct bpsr_fabric_event event;
    while (port->adapter.listener != NULL && bpsr_fabric_next_event(&port->adapter, &event)) {
        if (event.kind == BPSR_FABRIC_REQUEST)
            bpsr_fabric_refuse(&port->adapter, event.request);
    }
    bpsr_io_release(port->core, &port->readable);
    bpsr_adapter_close(&port->adapter);
    bpsr_map_destroy(&port->keys, NULL);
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

/* Closing a connection gives back all that was posted on it. A shared endpoint keeps its receives,
 * and may never complete a send to a peer that has gone. EFA also loses its count of messages if
 * only one end forgets an address, so such a port takes no more circuits. */
static void detach(struct bpsr_circuit *circuit) {
    struct bpsr_port *port = circuit->port;
    bool connects = port->adapter.connects;
    if (!connects)
        withdraw(port);
    else if (circuit->endpoint != NULL)
        fi_close(&circuit->endpoint->fid);
    circuit->endpoint = NULL;
    BPSR_LIST_EACH_OF (struct bpsr_message, sibling, message, &port->adapter.messages) {
        if (message->circuit != circuit)
            continue;
        bool is_posted = message->is_sending && message != circuit->unposted;
        if (connects || !(is_posted || message->is_for_receiving))
            retire(port, message);
        if (message->is_sending)
            stop_counting(port, message);
        message->circuit = NULL;
    }
    bpsr_map_remove(&port->keys, &circuit->node);
    bpsr_list_remove(&circuit->sibling);
    bpsr_list_remove(&circuit->waiting);
}

void bpsr_circuit_close(struct bpsr_circuit *circuit) {
    struct bpsr_port *port = circuit->port;
    detach(circuit);
    bpsr_task_schedule(port->core, &circuit->report, report_closed);
    if (port->keys.count > 0) {
        circuit->port = NULL;
        serve_soon(port);
        return;
    }
    withdraw(port);
    port->last_to_close = circuit;
    bpsr_timer_stop(port->core, &port->poll);
    bpsr_io_cancel(port->core, &port->readable);
}

/* ---- Opening ---- */

static struct bpsr_port *open_port(struct bpsr_core *core, const struct bpsr_fabric_wish *wish,
                                   struct bpsr_fault *fault) {
    struct bpsr_port *port = calloc(1, sizeof *port);
    if (port == NULL) {
        bpsr_fail(fault, BPSR_ERR_RESOURCE, "out of memory while opening the fabric");
        return NULL;
    }
    port->core = core;
    port->near = wish->address;
    port->can_grow = true;
    bpsr_map_init(&port->keys);
    bpsr_list_init(&port->circuits);
    bpsr_list_init(&port->waiting);
    bpsr_list_init(&port->unposted_receives);
    bpsr_list_init(&port->retired);
    struct bpsr_adapter *adapter = &port->adapter;
    if (bpsr_adapter_open(adapter, wish, fault) != 0) {
        destroy_port(port);
        return NULL;
    }
    port->readable =
        (struct bpsr_io){.kind = BPSR_IO_READABLE, .fd = adapter->wait_fd, .done = became_readable};
    port->next = core->ports;
    bpsr_log(&core->reactor->log, BPSR_LOG_INFO, "reactor %u uses libfabric's %s on %s, and %s",
             core->index, adapter->card.provider, adapter->info->domain_attr->name,
             adapter->card.polls ? "polls it" : "waits on its descriptor");
    return core->ports = port;
}

static bool suits(const struct bpsr_port *port, const struct bpsr_address *near) {
    return port->adapter.message_count + LEAST_BUFFERS <= BPSR_ADAPTER_MESSAGES &&
           port->near.length == near->length &&
           memcmp(&port->near.storage, &near->storage, near->length) == 0;
}

static struct bpsr_port *find_port(struct bpsr_core *core, struct bpsr_fabric_wish wish,
                                   struct bpsr_fault *fault) {
    char host[64]; /* Without its port, and not mapped into IPv6. */
    bpsr_address_host(&wish.address, host, sizeof host);
    bpsr_address_parse(&wish.address, host, 0);
    wish.turn += core->index;
    struct bpsr_port *port = core->ports;
    while (port != NULL && !suits(port, &wish.address))
        port = port->next;
    return port != NULL ? port : open_port(core, &wish, fault);
}

int bpsr_circuit_open(struct bpsr_circuit *circuit, struct bpsr_core *core,
                      const struct bpsr_fabric_wish *wish,
                      const struct bpsr_circuit_handler *handler, struct bpsr_fault *fault) {
    *circuit = (struct bpsr_circuit){.handler = handler};
    if (bpsr_random(&circuit->node.id, sizeof circuit->node.id) != 0)
        return bpsr_fail(fault, BPSR_ERR_RESOURCE, "this node's kernel gives no random numbers");
    struct bpsr_port *port = circuit->port = find_port(core, *wish, fault);
    if (port == NULL)
        return fault->status;
    circuit->card = port->adapter.card;
    circuit->card.key = circuit->node.id;
    circuit->card.message_bytes = bpsr_adapter_message_bytes(&port->adapter);
    if (circuit->card.message_bytes == BPSR_SMALL_MESSAGE_BYTES &&
        port->adapter.lockable_bytes != UINT64_MAX)
        say_slow(port, "ulimit -l leaves it small messages");
    circuit->endpoint = port->adapter.endpoint;
    circuit->is_connected = !port->adapter.connects;
    bpsr_list_init(&circuit->spare);
    bpsr_list_init(&circuit->waiting);
    bpsr_list_append(&port->circuits, &circuit->sibling);
    bpsr_map_insert(&port->keys, &circuit->node);
    for (int i = 0; i < LEAST_BUFFERS; i++) {
        if (add_buffer(circuit, i < BPSR_FABRIC_LEAST_WINDOW, fault))
            continue;
        detach(circuit);
        if (port->keys.count == 0) {
            withdraw(port);
            destroy_port(port);
        }
        return fault->status;
    }
    port->active_ns = core->now_ns;
    serve_soon(port);
    return 0;
}

#endif
