/* Finding a device, and trying it before a job depends on it. */
#ifdef BPSR_HAS_RDMA

#include "base/text.h"
#include "reactor/fabric/connections.h"
#include "reactor/fabric/locking.h"

/* The limit, as it was when hardware was last found. */
static _Atomic uint64_t lockable_bytes = UINT64_MAX;

/* It also has EFA install the handlers of signals that come with a first endpoint, while a SIGTERM
 * can't yet cut off one that is needed. */
static int try_device(const struct bpsr_fabric_wish *wish, struct bpsr_fault *fault) {
    struct bpsr_adapter adapter;
    struct fid_ep *endpoint = NULL;
    int status = bpsr_adapter_open(&adapter, wish, fault), result;
    if (status == 0 && bpsr_adapter_add_message(&adapter, bpsr_adapter_message_bytes(&adapter),
                                                true, fault) == NULL)
        status = fault->status;
    if (status == 0 && adapter.connects &&
        (result = bpsr_fabric_prepare_dial(&adapter, adapter.card.address, &endpoint)) != 0)
        status = bpsr_adapter_explain(&adapter, "open an endpoint", result, fault);
    if (endpoint != NULL)
        fi_close(&endpoint->fid);
    bpsr_adapter_close(&adapter);
    return status;
}

int bpsr_fabric_find(struct bpsr_fabric_device *device, const char *names, int64_t circuits,
                     struct bpsr_fault *fault) {
    struct bpsr_fabric_wish wish = {.names = names};
    struct bpsr_signals saved;
    struct fi_info *info = NULL;
    *device = (struct bpsr_fabric_device){.lockable_bytes = bpsr_lockable_bytes()};
    if (bpsr_libfabric_load(fault) != 0)
        return fault->status;
    bpsr_signals_save(&saved);
    int status = bpsr_device_choose(&info, &wish, fault);
    bpsr_signals_take_back(&saved);
    if (info == NULL)
        return status;
    bpsr_text_copy(device->provider, sizeof device->provider, info->fabric_attr->prov_name);
    bpsr_text_copy(device->name, sizeof device->name, info->domain_attr->name);
    device->is_hardware = bpsr_device_is_hardware(info);
    bpsr_libfabric()->freeinfo(info);
    /* Software locks nothing, and a job on loopback must listen nowhere else. */
    if (!device->is_hardware)
        return 0;
    lockable_bytes = device->lockable_bytes;
    status = bpsr_fabric_check_room(circuits, fault);
    return status != 0 ? status : try_device(&wish, fault);
}

int bpsr_fabric_check_room(int64_t circuits, struct bpsr_fault *fault) {
    return bpsr_locking_check(lockable_bytes, circuits, fault);
}

#endif
