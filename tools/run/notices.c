#include "notices.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum {
    MOST_AT_ONCE = 1024 /* So that a flood can't hold the supervisor. */
};

int notices_open(struct notices *notices, int rank) {
    *notices = (struct notices){.name = random_text()};
    if (rank != BPSR_UNSET)
        notices->self = (struct bpsr_node_id){BPSR_NODE_RANK, (uint32_t)rank};
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = strlen(notices->name.text);
    memcpy(address.sun_path + 1, notices->name.text, length);
    notices->fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (notices->fd < 0)
        return errno;
    if (setsockopt(notices->fd, SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int)) == 0 &&
        bind(notices->fd, (struct sockaddr *)&address,
             (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length)) == 0)
        return 0;
    int error = errno;
    close(notices->fd);
    return error;
}

/* Any user can send to an abstract socket. */
static bool is_from_our_user(const struct msghdr *message) {
    const struct cmsghdr *control = CMSG_FIRSTHDR(message);
    struct ucred sender;
    if (control == NULL || control->cmsg_type != SCM_CREDENTIALS)
        return false;
    memcpy(&sender, CMSG_DATA(control), sizeof sender);
    return sender.uid == getuid();
}

static void take(struct notices *notices, const struct bpsr_notice *notice) {
    if (notice->status == 0) {
        notices->self = notice->node;
        notices->has_joined = true;
        notices->failure = (struct bpsr_notice){0};
    } else {
        notices->failure = *notice;
        notices->failure_ns = now_ns();
    }
}

void notices_read(struct notices *notices) {
    for (int count = 0; count < MOST_AT_ONCE; count++) {
        struct bpsr_notice notice;
        _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(struct ucred))];
        struct msghdr message = {.msg_iov = &(struct iovec){&notice, sizeof notice},
                                 .msg_iovlen = 1,
                                 .msg_control = control,
                                 .msg_controllen = sizeof control};
        ssize_t length = recvmsg(notices->fd, &message, MSG_TRUNC);
        if (length < 0)
            return;
        if (length == sizeof notice && is_from_our_user(&message))
            take(notices, &notice);
    }
}
