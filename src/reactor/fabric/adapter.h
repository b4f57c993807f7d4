/* A port's objects in libfabric: an endpoint in a domain of its own, so that cores share nothing,
 * with its queue, its peers' addresses and its registered buffers. On one core. */
#ifndef BPSR_REACTOR_ADAPTER_H
#define BPSR_REACTOR_ADAPTER_H

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include "reactor/fabric/libfabric.h"

/* A registered buffer. */
struct bpsr_message {
    struct fi_context2 context; /* The provider's, while the message is posted. */
    struct bpsr_list node;
    struct bpsr_message *older; /* Among all of the adapter's. */
    uint8_t *bytes;
    struct fid_mr *region;
    bool is_for_receiving;

    struct bpsr_circuit *sender; /* NULL once that has closed. */
    size_t length;
    bool urgent;
};

struct bpsr_adapter {
    struct bpsr_fabric_card card; /* Without a key. */
    int wait_fd;                  /* Unless card.polls. */
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *addresses;
    struct fid_cq *queue;
    struct fid_ep *endpoint;
    struct bpsr_map peers;
    struct bpsr_message *newest;
    uint64_t regions;
};

/* adapter is zeroed, and needs closing whatever the outcome. near may be NULL. */
int bpsr_adapter_open(struct bpsr_adapter *adapter, const char *wanted,
                      const struct bpsr_address *near, struct bpsr_fault *fault);

/* A buffer of card.message_bytes that lives as long as the adapter; or NULL, with fault filled. */
struct bpsr_message *bpsr_adapter_add_message(struct bpsr_adapter *adapter, bool for_receiving,
                                              struct bpsr_fault *fault);

/* The fault's text is about the peer. */
int bpsr_adapter_add_peer(struct bpsr_adapter *adapter, const struct bpsr_fabric_card *theirs,
                          uint64_t *peer, struct bpsr_fault *fault);

/* A provider that lacks memory, or a descriptor for a connection, only ever says to try again.
 * Gives the errno value for what this process lacks, or 0. */
int bpsr_adapter_shortage(bool is_connecting);

/* Drops whatever is posted. */
void bpsr_adapter_close(struct bpsr_adapter *adapter);

#endif
