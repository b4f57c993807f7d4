#ifdef BPSR_HAS_RDMA

#include "reactor/fabric/connections.h"

#include <rdma/fi_cm.h>
#include <stdlib.h>
#include <string.h>

enum {
    PRIVATE_BYTES = 256 /* The most that a request brings. InfiniBand pads it. */
};

static bool read_error(struct bpsr_adapter *adapter, struct bpsr_fabric_event *event) {
    struct fi_eq_err_entry entry = {0};
    if (fi_eq_readerr(adapter->events, &entry, 0) < 0)
        return false;
    *event = (struct bpsr_fabric_event){
        .kind = BPSR_FABRIC_ENDED, .subject = entry.fid, .error = abs(entry.err)};
    return true;
}

bool bpsr_fabric_next_event(struct bpsr_adapter *adapter, struct bpsr_fabric_event *event) {
    uint8_t bytes[sizeof(struct fi_eq_cm_entry) + PRIVATE_BYTES] __attribute__((aligned)) = {0};
    const struct fi_eq_cm_entry *entry = (const struct fi_eq_cm_entry *)bytes;
    uint32_t kind;
    ssize_t length = fi_eq_read(adapter->events, &kind, bytes, sizeof bytes, 0);
    if (length < 0)
        return length == -FI_EAVAIL && read_error(adapter, event);
    *event = (struct bpsr_fabric_event){
        .kind = kind == FI_CONNREQ     ? BPSR_FABRIC_REQUEST
                : kind == FI_CONNECTED ? BPSR_FABRIC_CONNECTED
                                       : BPSR_FABRIC_ENDED,
        .request = entry->info,
        .subject = entry->fid,
        .error = FI_ECONNRESET,
    };
    memcpy(&event->key, entry->data, sizeof event->key);
    return true;
}

static int open_endpoint(struct bpsr_adapter *adapter, struct fi_info *info,
                         struct fid_ep **endpoint) {
    struct fid_ep *opened;
    int result = fi_endpoint(adapter->domain, info, &opened, NULL);
    if (result != 0)
        return result;
    *endpoint = opened;
    if ((result = fi_ep_bind(opened, &adapter->events->fid, 0)) != 0 ||
        (result = fi_ep_bind(opened, &adapter->queue->fid, FI_TRANSMIT | FI_RECV)) != 0)
        return result;
    return fi_enable(opened);
}

int bpsr_fabric_prepare_dial(struct bpsr_adapter *adapter, const void *address,
                             struct fid_ep **endpoint) {
    struct fi_info info = *adapter->info;
    info.dest_addr = (void *)address;
    info.dest_addrlen = adapter->card.address_bytes;
    return open_endpoint(adapter, &info, endpoint);
}

int bpsr_fabric_prepare_answer(struct bpsr_adapter *adapter, struct fi_info *request,
                               struct fid_ep **endpoint) {
    request->tx_attr->size = adapter->info->tx_attr->size;
    request->rx_attr->size = adapter->info->rx_attr->size;
    int result = open_endpoint(adapter, request, endpoint);
    bpsr_libfabric()->freeinfo(request);
    return result;
}

void bpsr_fabric_refuse(struct bpsr_adapter *adapter, struct fi_info *request) {
    fi_reject(adapter->listener, request->handle, NULL, 0);
    bpsr_libfabric()->freeinfo(request);
}

#endif
