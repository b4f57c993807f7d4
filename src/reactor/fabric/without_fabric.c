/* The fabric of a build without libfabric's headers. None is found, so no circuit ever opens. */
#ifndef BPSR_HAS_RDMA

#include "reactor/fabric/fabric.h"

static int refuse(struct bpsr_fault *fault) {
    return bpsr_fail(fault, BPSR_ERR_UNSUPPORTED,
                     "DMLC_ENABLE_RDMA is on, but this build has no RDMA support; build again with "
                     "libfabric's headers (Debian's libfabric-dev), or unset it to use TCP");
}

int bpsr_fabric_find(struct bpsr_fabric_device *device, const char *names, int64_t circuits,
                     struct bpsr_fault *fault) {
    (void)names, (void)circuits;
    *device = (struct bpsr_fabric_device){0};
    return refuse(fault);
}

int bpsr_fabric_check_room(int64_t circuits, struct bpsr_fault *fault) {
    (void)circuits;
    return refuse(fault);
}

int bpsr_circuit_open(struct bpsr_circuit *circuit, struct bpsr_core *core,
                      const struct bpsr_fabric_wish *wish,
                      const struct bpsr_circuit_handler *handler, struct bpsr_fault *fault) {
    (void)circuit, (void)core, (void)wish, (void)handler;
    return refuse(fault);
}

int bpsr_circuit_connect(struct bpsr_circuit *circuit, const struct bpsr_fabric_card *theirs,
                         struct bpsr_fault *fault) {
    (void)circuit, (void)theirs;
    return refuse(fault);
}

uint8_t *bpsr_circuit_buffer(struct bpsr_circuit *circuit) {
    (void)circuit;
    return NULL;
}

void bpsr_circuit_send(struct bpsr_circuit *circuit, size_t bytes, bool urgent) {
    (void)circuit, (void)bytes, (void)urgent;
}

void bpsr_circuit_widen(struct bpsr_circuit *circuit) {
    (void)circuit;
}

void bpsr_circuit_stir(struct bpsr_circuit *circuit) {
    (void)circuit;
}

void bpsr_circuit_close(struct bpsr_circuit *circuit) {
    (void)circuit;
}

#endif
