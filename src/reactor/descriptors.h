/* The descriptors that a forked child must not keep: sockets, and rings, whose requests hold
 * sockets open. Any thread. */
#ifndef BPSR_REACTOR_DESCRIPTORS_H
#define BPSR_REACTOR_DESCRIPTORS_H

/* Takes a system call's result, and returns the descriptor or -errno. */
int bpsr_descriptor_own(int fd);

/* Before closing it. Returns fd. */
int bpsr_descriptor_disown(int fd);

/* In a forked child: closes its copies, which ends no connection. */
void bpsr_descriptors_close_inherited(void);

#endif
