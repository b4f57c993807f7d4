#ifdef BPSR_HAS_NCCL

#include "cuda/listeners.h"

#include <linux/filter.h>
#include <net/if_arp.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <sys/socket.h>

#include "base/util.h"

static const struct sock_filter local_only[] = {
    BPF_STMT(BPF_LD | BPF_W | BPF_ABS, (uint32_t)(SKF_AD_OFF + SKF_AD_HATYPE)),
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, ARPHRD_LOOPBACK, 0, 1),
    BPF_STMT(BPF_RET | BPF_K, UINT32_MAX),
    BPF_STMT(BPF_RET | BPF_K, 0),
};

static atomic_bool is_shared;
static atomic_int highest_filtered = -1;

/* The descriptor may be anything by now. */
static void remove_filter(int fd) {
    struct sock_filter found[BPSR_COUNT(local_only)] = {0};
    socklen_t count = BPSR_COUNT(found);
    if (getsockopt(fd, SOL_SOCKET, SO_GET_FILTER, found, &count) == 0 &&
        memcmp(found, local_only, sizeof found) == 0)
        setsockopt(fd, SOL_SOCKET, SO_DETACH_FILTER, &(int){0}, sizeof(int));
}

void bpsr_listeners_confine(int fd) {
    struct sock_fprog program = {BPSR_COUNT(local_only), (struct sock_filter *)local_only};
    int family = AF_UNSPEC;
    getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &family, &(socklen_t){sizeof family});
    if ((family != AF_INET && family != AF_INET6) ||
        setsockopt(fd, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof program) != 0)
        return;
    int highest = atomic_load(&highest_filtered);
    while (highest < fd && !atomic_compare_exchange_weak(&highest_filtered, &highest, fd))
        continue;
    /* Partner: bpsr_listeners_open. One of the two sees the other's store. */
    if (atomic_load(&is_shared))
        remove_filter(fd);
}

void bpsr_listeners_open(void) {
    if (atomic_exchange(&is_shared, true))
        return;
    for (int each = atomic_load(&highest_filtered); each >= 0; each--)
        remove_filter(each);
}

#endif
