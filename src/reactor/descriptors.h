/* The descriptors that a forked child must not keep: sockets, and rings, whose requests hold
 * sockets open. Any thread. */
#ifndef BPSR_REACTOR_DESCRIPTORS_H
#define BPSR_REACTOR_DESCRIPTORS_H

#include <stdbool.h>

/* Takes a system call's result, and returns the descriptor or -errno. */
int bpsr_descriptor_own(int fd);

/* Before closing it. Returns fd. */
int bpsr_descriptor_disown(int fd);

/* In a forked child: closes its copies, which ends no connection. */
void bpsr_descriptors_close_inherited(void);

/* Whether half of the process's limit is still free beyond one that it has just been given. */
bool bpsr_descriptor_can_be_spared(int fd);

#endif
