#include "cuda/trainer.h"

#include <stdatomic.h>

static atomic_bool is_in_use;
static atomic_uint reservations;

bool bpsr_trainer_uses_nccl(void) {
    return atomic_load(&is_in_use);
}

bool bpsr_nccl_reserve(void) {
    atomic_fetch_add(&reservations, 1);
    /* Partner: listen_for_nccl. One of the two sees the other's store. */
    if (!atomic_load(&is_in_use))
        return true;
    bpsr_nccl_release();
    return false;
}

void bpsr_nccl_release(void) {
    atomic_fetch_sub(&reservations, 1);
}

#ifdef BPSR_HAS_NCCL

#include <ifaddrs.h>
#include <nccl.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <time.h>

#include "base/util.h"
#include "cuda/imports.h"
#include "cuda/listeners.h"
#include "cuda/symbols.h"

/* NCCL listens on threads that it starts. They inherit their timer slack, unlike anything
 * thread-local, so one nanosecond more than the default marks them. */
#define MARK_NS 50001

static bool is_watching;
static _Thread_local bool has_listed_interfaces;

static bool is_marked(void) {
    return prctl(PR_GET_TIMERSLACK, 0L, 0L, 0L, 0L) == MARK_NS;
}

static int listen_for_nccl(int fd, int backlog) {
    if (is_marked()) {
        bpsr_listeners_confine(fd);
    } else {
        atomic_store(&is_in_use, true);
        while (atomic_load(&reservations) > 0)
            nanosleep(&(struct timespec){.tv_nsec = BPSR_MILLISECOND}, NULL);
        bpsr_listeners_open();
    }
    return listen(fd, backlog);
}

static int list_interfaces_for_nccl(struct ifaddrs **interfaces) {
    has_listed_interfaces = true;
    return getifaddrs(interfaces);
}

/* NCCL chooses its interface for the first id or communicator of a process. So if it doesn't now,
 * the trainer was there before. A version that chose in some other way would only go unused. */
static bool is_first_user(void *library) {
    static const char *const names[] = {"ncclGetUniqueId"};
    __typeof__(&ncclGetUniqueId) get_unique_id;
    ncclUniqueId id;
    if (bpsr_symbols_find(library, names, 1, (void *)&get_unique_id) == NULL &&
        bpsr_imports_replace(library, "getifaddrs", (void (*)(void))list_interfaces_for_nccl))
        get_unique_id(&id);
    return has_listed_interfaces;
}

static void watch(void) {
    void *library = dlopen(BPSR_NCCL_LIBRARY, RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD);
    is_watching = library != NULL && is_marked() &&
                  bpsr_imports_replace(library, "listen", (void (*)(void))listen_for_nccl);
    if (!is_watching || !is_first_user(library))
        atomic_store(&is_in_use, true);
}

bool bpsr_trainer_watch(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    prctl(PR_SET_TIMERSLACK, (unsigned long)MARK_NS, 0L, 0L, 0L);
    pthread_once(&once, watch);
    return is_watching;
}

#endif
