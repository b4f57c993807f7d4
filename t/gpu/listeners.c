/* Who can reach the ports of NCCL's double. DOUBLE_NCCL_HOST is this machine's address, and the
 * argument the network namespace of another. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <nccl.h>
#include <poll.h>
#include <sched.h>
#include <unistd.h>

#include "cuda/trainer.h"
#include "trial.h"

enum {
    MOST_DESCRIPTORS = 1024,
    SILENCE_MS = 100,
};

static int socket_in(const char *namespace) {
    int here = open("/proc/thread-self/ns/net", O_RDONLY), there = open(namespace, O_RDONLY);
    REQUIRE(here >= 0 && there >= 0 && setns(there, CLONE_NEWNET) == 0);
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
    REQUIRE(fd >= 0 && setns(here, CLONE_NEWNET) == 0);
    close(here);
    close(there);
    return fd;
}

static bool connects(const char *namespace, const struct sockaddr_in *address, int wait_ms) {
    struct pollfd dial = {.fd = socket_in(namespace), .events = POLLOUT};
    bool connected = connect(dial.fd, (const struct sockaddr *)address, sizeof *address) == 0 ||
                     (poll(&dial, 1, wait_ms) == 1 && dial.revents == POLLOUT);
    close(dial.fd);
    return connected;
}

/* Gives their number. */
static int check_listeners(const struct trial *trial, bool are_open) {
    const char *host = getenv("DOUBLE_NCCL_HOST");
    int count = 0;
    REQUIRE(host != NULL);
    for (int fd = 0; fd < MOST_DESCRIPTORS; fd++) {
        struct sockaddr_in address = {0};
        int listens = 0;
        getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens});
        getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address});
        if (!listens || address.sin_family != AF_INET || address.sin_addr.s_addr != inet_addr(host))
            continue;
        REQUIRE(connects("/proc/thread-self/ns/net", &address, PATIENCE_MS));
        REQUIRE(connects(trial->argument, &address, are_open ? PATIENCE_MS : SILENCE_MS) ==
                are_open);
        count++;
    }
    return count;
}

void try_listeners(struct trial *trial) {
    static const char *const names[] = {"ncclGetUniqueId"};
    __typeof__(&ncclGetUniqueId) get_unique_id;
    ncclUniqueId id;
    /* As torch has, long before it makes a call. */
    void *library = dlopen(BPSR_NCCL_LIBRARY, RTLD_LAZY);
    REQUIRE(bpsr_symbols_find(library, names, 1, (void *)&get_unique_id) == NULL);
    sum_once(trial, 1, trial->scale);
    int count = check_listeners(trial, false);
    REQUIRE(count == (trial->rank == 0 ? 3 : 2));
    REQUIRE(get_unique_id(&id) == ncclSuccess);
    REQUIRE(check_listeners(trial, true) == count + 1);
    sum_once(trial, 2, trial->scale);
}
