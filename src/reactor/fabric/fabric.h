/* Reliable messages over libfabric, which is loaded on request. They may arrive out of order.
 *
 * A circuit is one end of a conversation, with registered buffers of its own. A core's circuits
 * share a port on a device, which opens with the first and closes with the last. The provider never
 * sees a caller's memory, because a message that has been posted can't be called back. */
#ifndef BPSR_REACTOR_FABRIC_H
#define BPSR_REACTOR_FABRIC_H

#include "base/map.h"
#include "reactor/reactor.h"
#include "reactor/socket.h"

enum {
    BPSR_FABRIC_ADDRESS_BYTES = 256,
    BPSR_FABRIC_NAME_BYTES = 64,
    BPSR_FABRIC_SMALLEST_MESSAGE_BYTES = 256,
    BPSR_FABRIC_LEAST_WINDOW = 3,
    BPSR_FABRIC_MOST_WINDOW = 32,
};

struct bpsr_fabric_device {
    char provider[BPSR_FABRIC_NAME_BYTES], name[BPSR_FABRIC_NAME_BYTES];
    bool is_hardware;
    uint64_t lockable_bytes; /* UINT64_MAX without a limit. */
};

/* Which device to take. */
struct bpsr_fabric_wish {
    const char *names; /* BPSR_RDMA_DEVICE, which may be empty. */
    uint32_t turn;     /* Among devices that are equally good. */
    /* Of the TCP connection, which a software provider must use too. Its length may be 0. */
    struct bpsr_address address;
};

/* Loads libfabric and finds a device. Hardware must also open an endpoint, and be allowed to lock
 * the memory for so many circuits; if it can't, device is filled all the same. It may block, so not
 * on a reactor. It must have succeeded before any circuit opens. */
int bpsr_fabric_find(struct bpsr_fabric_device *device, const char *names, int64_t circuits,
                     struct bpsr_fault *fault);

/* The check of locked memory again, for a node that now knows how many circuits it will have. */
int bpsr_fabric_check_room(int64_t circuits, struct bpsr_fault *fault);

/* What the other end of a circuit must be told. */
struct bpsr_fabric_card {
    struct bpsr_id key; /* Random. Each message to this end must begin with it. */
    uint32_t message_bytes;
    uint32_t polls; /* It has no wait descriptor, so it is slow to notice a message when idle. */
    char provider[BPSR_FABRIC_NAME_BYTES];
    uint16_t address_bytes;
    /* Some are text, so zeros follow. */
    _Alignas(struct sockaddr_storage) uint8_t address[BPSR_FABRIC_ADDRESS_BYTES + 1];
};

struct bpsr_circuit;

/* None runs inside a call to the circuit, and after bpsr_circuit_close only the last does. */
struct bpsr_circuit_handler {
    /* message is lent for the call, and includes its key. */
    void (*arrived)(struct bpsr_circuit *circuit, const uint8_t *message, size_t bytes);
    /* After bpsr_circuit_buffer gave NULL: it is worth asking again. */
    void (*ready)(struct bpsr_circuit *circuit);
    void (*failed)(struct bpsr_circuit *circuit, const struct bpsr_fault *fault);
    void (*closed)(struct bpsr_circuit *circuit);
};

/* It belongs to one core. */
struct bpsr_circuit {
    struct bpsr_fabric_card card;
    /* The messages that the peer may have on their way. A buffer is free again before the end of
     * the turn in which its message arrived. It begins as the least, and never shrinks. */
    uint32_t window;

    const struct bpsr_circuit_handler *handler;
    struct bpsr_port *port;
    struct bpsr_map_node node;
    struct bpsr_list sibling;
    struct fid_ep *endpoint; /* Its own, or the port's. NULL until there is a peer. */
    uint64_t peer;
    bool is_connected, has_delivered;
    uint32_t send_buffers;
    struct bpsr_list spare;
    struct bpsr_message *unposted; /* The provider had no room for it, or was still connecting. */
    struct bpsr_list waiting;
    struct bpsr_task report;
};

/* Messages may arrive from now on. After a failure there is nothing to close. */
int bpsr_circuit_open(struct bpsr_circuit *circuit, struct bpsr_core *core,
                      const struct bpsr_fabric_wish *wish,
                      const struct bpsr_circuit_handler *handler, struct bpsr_fault *fault);

/* Once, before sending. The fault's text is about the peer. */
int bpsr_circuit_connect(struct bpsr_circuit *circuit, const struct bpsr_fabric_card *theirs,
                         struct bpsr_fault *fault);

/* Room for card.message_bytes, or NULL for now. The caller may fill it and send it at once. A
 * message that isn't urgent may take 0.1 s, and lets a port that polls stay idle. */
uint8_t *bpsr_circuit_buffer(struct bpsr_circuit *circuit);
void bpsr_circuit_send(struct bpsr_circuit *circuit, size_t bytes, bool urgent);

/* Adds one to the window, unless the circuit has its share of the port's memory. */
void bpsr_circuit_widen(struct bpsr_circuit *circuit);

/* Messages are flowing, or about to. */
void bpsr_circuit_stir(struct bpsr_circuit *circuit);

/* Once. What has been sent may be lost. */
void bpsr_circuit_close(struct bpsr_circuit *circuit);

#endif
