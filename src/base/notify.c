#include "base/notify.h"

#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/spool.h"

static void notify(const struct bpsr_settings *settings, struct bpsr_notice notice) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t length = strlen(settings->notify_socket);
    if (length == 0 || length >= sizeof address.sun_path)
        return;
    memcpy(address.sun_path + 1, settings->notify_socket, length);
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return;
    sendto(fd, &notice, sizeof notice, MSG_NOSIGNAL, (struct sockaddr *)&address,
           (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length));
    close(fd);
}

void bpsr_notify_joined(const struct bpsr_settings *settings, struct bpsr_node_id self) {
    notify(settings, (struct bpsr_notice){.node = self});
}

void bpsr_notify_failed(const struct bpsr_settings *settings, const struct bpsr_fault *fault) {
    /* The job outlives the first, and the second only follows from what the program chose. */
    if (fault->culprit.kind != BPSR_NODE_NONE && fault->status != BPSR_ERR_REGROUP &&
        fault->status != BPSR_ERR_CANCELLED)
        notify(settings, (struct bpsr_notice){fault->status, fault->cause, fault->culprit});
}

int bpsr_fault_deliver(const struct bpsr_settings *settings, const struct bpsr_fault *fault) {
    *bpsr_thread_fault() = *fault;
    bpsr_notify_failed(settings, fault);
    bpsr_spool_flush();
    return fault->status;
}
