/* Choosing a device. Any thread, once libfabric has loaded. */
#ifndef BPSR_REACTOR_DEVICES_H
#define BPSR_REACTOR_DEVICES_H

#include "reactor/fabric/fabric.h"
#include "reactor/fabric/libfabric.h"

/* The candidates are the devices that the wish names; otherwise those on one network with the
 * device that has its address, or with the first. Those near this thread's processors take turns.
 * The caller frees *chosen with freeinfo. It may block until it has succeeded once, and from then
 * on knows only the devices that there were. */
int bpsr_device_choose(struct fi_info **chosen, const struct bpsr_fabric_wish *wish,
                       struct bpsr_fault *fault);

bool bpsr_device_is_hardware(const struct fi_info *device);

#endif
