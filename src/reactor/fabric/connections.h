/* The endpoints of an adapter that connects: one for each circuit. The end that dials shows the
 * other's key. Results are 0 or libfabric's negative errors. On the adapter's core. */
#ifndef BPSR_REACTOR_CONNECTIONS_H
#define BPSR_REACTOR_CONNECTIONS_H

#include "reactor/fabric/adapter.h"

struct bpsr_fabric_event {
    enum {
        BPSR_FABRIC_REQUEST,
        BPSR_FABRIC_CONNECTED,
        BPSR_FABRIC_ENDED,
    } kind;
    /* A request must be answered or refused. Its key is zero if it came without one. */
    struct fi_info *request;
    struct bpsr_id key;
    /* The other two are about this, which may be no endpoint of the caller's. */
    const struct fid *subject;
    int error; /* Positive. */
};

/* False if there is none. */
bool bpsr_fabric_next_event(struct bpsr_adapter *adapter, struct bpsr_fabric_event *event);

/* Both make an endpoint, which takes receives before the caller's fi_connect or fi_accept. Once it
 * is set, *endpoint needs closing whatever the outcome. */
int bpsr_fabric_prepare_dial(struct bpsr_adapter *adapter, const void *address,
                             struct fid_ep **endpoint);
int bpsr_fabric_prepare_answer(struct bpsr_adapter *adapter, struct fi_info *request,
                               struct fid_ep **endpoint);

void bpsr_fabric_refuse(struct bpsr_adapter *adapter, struct fi_info *request);

#endif
