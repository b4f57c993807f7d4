/* A port's objects in libfabric, in a domain of their own so that cores share nothing. On one core.
 *
 * Where the device makes connections, as verbs does, each circuit has an endpoint of its own; see
 * connections.h. Otherwise, as on EFA, they all share the adapter's. */
#ifndef BPSR_REACTOR_ADAPTER_H
#define BPSR_REACTOR_ADAPTER_H

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include "reactor/fabric/devices.h"

enum {
    /* Its queue of completions has room for them all, since verbs can't survive an overrun. */
    BPSR_ADAPTER_MESSAGES = 1024,
    BPSR_SMALL_MESSAGE_BYTES = 16 * 1024, /* Where little memory may be locked. */
};

/* A registered buffer. */
struct bpsr_message {
    struct fi_context2 context; /* The provider's, while the message is posted. */
    struct bpsr_list sibling;   /* Among all of the adapter's. */
    uint8_t *bytes;
    size_t capacity;
    struct fid_mr *region;
    bool is_for_receiving;

    /* The port's. */
    struct bpsr_list node;
    struct bpsr_circuit *circuit; /* NULL once that has closed. */
    size_t length;
    bool is_sending, urgent;
};

struct bpsr_adapter {
    struct bpsr_fabric_card card; /* Without a key, or a size of message. */
    bool connects;
    uint64_t lockable_bytes;
    int wait_fd; /* Unless card.polls. */
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_cq *queue;
    struct bpsr_list messages;
    uint32_t message_count;
    uint64_t regions;

    /* If it connects. */
    struct fid_eq *events;
    struct fid_pep *listener;
    /* If not. */
    struct fid_av *addresses;
    struct fid_ep *endpoint;
    struct bpsr_map peers;
};

/* It needs closing whatever the outcome. */
int bpsr_adapter_open(struct bpsr_adapter *adapter, const struct bpsr_fabric_wish *wish,
                      struct bpsr_fault *fault);

/* Readies wait_fd. Gives 0, -FI_EAGAIN if there is something to read first, or another error. */
int bpsr_adapter_prepare_to_wait(struct bpsr_adapter *adapter);

/* The size of a new circuit's messages, which is small if locked memory is scarce. */
uint32_t bpsr_adapter_message_bytes(const struct bpsr_adapter *adapter);

/* Whether there is locked memory for a buffer that a circuit could do without. */
bool bpsr_adapter_can_spare(const struct bpsr_adapter *adapter, size_t bytes);

/* NULL with fault filled. It lives until it is dropped, which a posted one can't be. */
struct bpsr_message *bpsr_adapter_add_message(struct bpsr_adapter *adapter, size_t bytes,
                                              bool for_receiving, struct bpsr_fault *fault);
void bpsr_adapter_drop_message(struct bpsr_adapter *adapter, struct bpsr_message *message);

/* Whether a peer's address is of the adapter's kind. In these two the fault is about the peer. */
int bpsr_adapter_check_peer(const struct bpsr_adapter *adapter,
                            const struct bpsr_fabric_card *theirs, struct bpsr_fault *fault);
/* Only if it doesn't connect. */
int bpsr_adapter_add_peer(struct bpsr_adapter *adapter, const struct bpsr_fabric_card *theirs,
                          uint64_t *peer, struct bpsr_fault *fault);

/* Fills fault for a call that gave result, and names the limit if one is to blame. */
int bpsr_adapter_explain(const struct bpsr_adapter *adapter, const char *deed, int result,
                         struct bpsr_fault *fault);

/* A provider that lacks memory, or a descriptor for a connection, may never say so. Gives the errno
 * value for what this process lacks, or 0. */
int bpsr_adapter_shortage(bool is_connecting);

/* After its connections. Drops whatever is posted. */
void bpsr_adapter_close(struct bpsr_adapter *adapter);

#endif
