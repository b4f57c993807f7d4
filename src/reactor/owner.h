/* Whose the other end of a connection within this machine is. */
#ifndef BPSR_REACTOR_OWNER_H
#define BPSR_REACTOR_OWNER_H

#include <stdbool.h>

/* 1 if it is this process's user's, 0 if it is another's, and -errno if the kernel doesn't say:
 * the other end is elsewhere, has been closed or hasn't been accepted yet. For TCP it takes a
 * descriptor for a moment. Doesn't block. */
int bpsr_socket_is_ours(int fd);

/* bpsr_socket_accept, but it leaves that descriptor free. */
int bpsr_socket_accept_sparing_one(int listener);

/* Whether bpsr_socket_is_ours would take strangers for this user. Not on a reactor. */
bool bpsr_users_look_alike(void);

#endif
