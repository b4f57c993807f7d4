#ifdef BPSR_HAS_RDMA

#include "reactor/fabric/libfabric.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"
#include "base/util.h"

#define LIBRARY "libfabric.so.1"
#define MONITOR "FI_MR_CACHE_MONITOR"
#define OLDEST_VERSION FI_VERSION(1, 9)
/* From here on EFA lets the device read large messages. Later versions have larger structs. */
#define WANTED_VERSION FI_VERSION(1, 18)

/* Written once, since a process has one copy of the library. */
static struct {
    struct bpsr_libfabric calls;
    char error[256];
    char **environment;
} loaded;

const struct bpsr_libfabric *bpsr_libfabric(void) {
    return &loaded.calls;
}

/* ---- Signals ---- */

void bpsr_signals_save(struct bpsr_signals *saved) {
    memset(saved, 0, sizeof *saved);
    for (int number = 1; number < NSIG; number++)
        sigaction(number, NULL, &saved->actions[number]);
}

static bool is_in_libfabric(void *function) {
    Dl_info theirs, libfabric;
    return dladdr(function, &theirs) != 0 &&
           dladdr((void *)loaded.calls.getinfo, &libfabric) != 0 &&
           theirs.dli_fbase == libfabric.dli_fbase;
}

static void restore_signals(const struct bpsr_signals *saved, bool whoever_changed_them) {
    for (int number = 1; number < NSIG; number++) {
        struct sigaction now;
        if (sigaction(number, NULL, &now) == 0 &&
            now.sa_handler != saved->actions[number].sa_handler &&
            (whoever_changed_them || is_in_libfabric((void *)now.sa_handler)))
            sigaction(number, &saved->actions[number], NULL);
    }
}

void bpsr_signals_take_back(const struct bpsr_signals *saved) {
    restore_signals(saved, false);
}

/* ---- Loading ---- */

uint32_t bpsr_libfabric_version(void) {
    return (uint32_t)bpsr_min(loaded.calls.version(), WANTED_VERSION);
}

static bool find_calls(void *library) {
    struct bpsr_libfabric *calls = &loaded.calls;
#define FIND(name) ((calls->name = (__typeof__(calls->name))dlsym(library, "fi_" #name)) != NULL)
    return FIND(version) && FIND(getinfo) && FIND(dupinfo) && FIND(freeinfo) && FIND(fabric) &&
           FIND(strerror);
#undef FIND
}

/* Before Linux 5.12 a fork would take registered pages from under the device, and EFA would rather
 * abort the process. This asks for what RDMAV_FORK_SAFE does. */
static void prepare_for_forks(void *library) {
    int (*prepare)(void) = (int (*)(void))dlsym(library, "ibv_fork_init");
    if (prepare != NULL)
        prepare();
}

/* setenv may free the array that another thread is reading, so this leaves that as it is. */
static bool add_to_environment(char *entry) {
    size_t count = 0;
    while (environ != NULL && environ[count] != NULL)
        count++;
    if ((loaded.environment = calloc(count + 2, sizeof entry)) == NULL)
        return false;
    loaded.environment[count] = entry;
    while (count-- > 0)
        loaded.environment[count] = environ[count];
    __atomic_store_n(&environ, loaded.environment, __ATOMIC_RELEASE);
    return true;
}

/* The first search loads the providers, and reads their variables. To keep a cache of registered
 * memory, which bpsr has no use for, they would rewrite the code of mmap and its kin while the
 * host's threads run it. Only the environment can say no. */
static void start_providers(void) {
    static char entry[] = MONITOR "=disabled";
    bool is_ours = getenv(MONITOR) == NULL && add_to_environment(entry);
    struct fi_info *providers = NULL;
    if (loaded.calls.getinfo(bpsr_libfabric_version(), NULL, NULL, FI_PROV_ATTR_ONLY, NULL,
                             &providers) == 0)
        loaded.calls.freeinfo(providers);
    if (is_ours)
        unsetenv(MONITOR);
}

static void open_library(void) {
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (library == NULL || !find_calls(library)) {
        const char *error = dlerror();
        bpsr_text_copy(loaded.error, sizeof loaded.error, error != NULL ? error : "it is empty");
    } else if (loaded.calls.version() < OLDEST_VERSION) {
        bpsr_text_copy(loaded.error, sizeof loaded.error, "it is older than 1.9");
    } else {
        prepare_for_forks(library);
        start_providers();
    }
}

/* Some of the libraries that it brings along take over SIGINT, SIGSEGV and more as they load. */
static void load(void) {
    struct bpsr_signals saved;
    /* Meanwhile they would reach handlers that end the process. */
    sigset_t endings, before;
    sigemptyset(&endings);
    sigaddset(&endings, SIGINT);
    sigaddset(&endings, SIGTERM);
    pthread_sigmask(SIG_BLOCK, &endings, &before);
    bpsr_signals_save(&saved);
    open_library();
    restore_signals(&saved, true);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

int bpsr_libfabric_load(struct bpsr_fault *fault) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (loaded.error[0] != '\0')
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "DMLC_ENABLE_RDMA is on, but libfabric can't be loaded (%s); install it "
                         "(Debian's libfabric1), or unset DMLC_ENABLE_RDMA to use TCP",
                         loaded.error);
    return 0;
}

#endif
