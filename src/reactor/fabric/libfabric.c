#ifdef BPSR_HAS_RDMA

#include "reactor/fabric/libfabric.h"

#include <dlfcn.h>
#include <netinet/in.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

#define LIBRARY "libfabric.so.1"
#define OLDEST_VERSION FI_VERSION(1, 9)
/* From here on EFA lets the device read large messages. Later versions have larger structs. */
#define WANTED_VERSION FI_VERSION(1, 18)

/* Written once, since a process has one copy of the library. */
static struct {
    struct bpsr_libfabric calls;
    char error[256];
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

static uint32_t version_to_ask_for(void) {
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
 * abort the process. This asks for what RDMAV_FORK_SAFE does, without touching the environment. */
static void prepare_for_forks(void *library) {
    int (*prepare)(void) = (int (*)(void))dlsym(library, "ibv_fork_init");
    if (prepare != NULL)
        prepare();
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
        /* The first search loads the providers, and their libraries. */
        struct fi_info *providers = NULL;
        if (loaded.calls.getinfo(version_to_ask_for(), NULL, NULL, FI_PROV_ATTR_ONLY, NULL,
                                 &providers) == 0)
            loaded.calls.freeinfo(providers);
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

/* ---- Choosing ---- */

/* Whether the first word of provider, such as "verbs;ofi_rxm", is in the list. */
static bool is_listed(const char *provider, const char *list) {
    size_t length = strcspn(provider, ";");
    while (*list != '\0') {
        size_t listed = strcspn(list, ",;");
        if (listed == length && bpsr_text_same_start(list, provider, length))
            return true;
        list += listed + (list[listed] != '\0');
    }
    return false;
}

static bool is_hardware(const struct fi_info *info) {
    return is_listed(info->fabric_attr->prov_name, "verbs,efa");
}

/* Not from the settings, because libfabric reads the real environment. */
static const char *named_providers(void) {
    const char *names = getenv("FI_PROVIDER");
    return names != NULL ? names : "";
}

static bool is_allowed(const struct fi_info *info) {
    const char *names = named_providers();
    /* All that verbs offers while its interface has no address, and not fit for use unasked. */
    if (is_hardware(info) && strstr(info->fabric_attr->prov_name, "ofi_rxd") != NULL &&
        strstr(names, "ofi_rxd") == NULL)
        return false;
    return is_hardware(info) || (names[0] != '^' && is_listed(info->fabric_attr->prov_name, names));
}

static struct fi_info *list_devices(void) {
    struct fi_info *hints = loaded.calls.dupinfo(NULL), *all = NULL;
    if (hints == NULL)
        return NULL;
    hints->caps = FI_MSG;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    /* Order isn't relied on. Asking for it passes over EFA's bare form, with its tiny messages. */
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    if (loaded.calls.getinfo(version_to_ask_for(), NULL, NULL, 0, hints, &all) != 0)
        all = NULL;
    loaded.calls.freeinfo(hints);
    return all;
}

/* False unless the device has an IP address. */
static bool source_of(const struct fi_info *info, struct bpsr_address *address) {
    bool is_ip = info->addr_format == FI_SOCKADDR || info->addr_format == FI_SOCKADDR_IN ||
                 info->addr_format == FI_SOCKADDR_IN6;
    if (!is_ip || info->src_addr == NULL || info->src_addrlen > sizeof address->storage)
        return false;
    *address = (struct bpsr_address){.length = (socklen_t)info->src_addrlen};
    memcpy(&address->storage, info->src_addr, info->src_addrlen);
    return true;
}

enum fitness {
    UNFIT,
    ELSEWHERE,
    SAME_FAMILY,
    SAME_ADDRESS,
};

static enum fitness fitness_of(const struct fi_info *info, const char *wanted,
                               const struct bpsr_address *near) {
    struct bpsr_address source;
    char ours[64], theirs[64];
    if (!is_allowed(info) || (wanted[0] != '\0' && strcmp(wanted, info->domain_attr->name) != 0) ||
        info->ep_attr->max_msg_size < BPSR_FABRIC_SMALLEST_MESSAGE_BYTES)
        return UNFIT;
    if (near == NULL || !source_of(info, &source))
        return ELSEWHERE;
    if (source.storage.ss_family != near->storage.ss_family)
        return is_hardware(info) ? ELSEWHERE : UNFIT;
    bpsr_address_host(near, ours, sizeof ours);
    bpsr_address_host(&source, theirs, sizeof theirs);
    return strcmp(ours, theirs) == 0 ? SAME_ADDRESS : SAME_FAMILY;
}

static int explain_lack(const struct fi_info *all, const char *wanted, struct bpsr_fault *fault) {
    char others[256] = "";
    const char *last = "";
    for (const struct fi_info *info = all; info != NULL; info = info->next) {
        if (fitness_of(info, "", NULL) != UNFIT && strcmp(last, info->domain_attr->name) != 0 &&
            strstr(others, last = info->domain_attr->name) == NULL)
            bpsr_text_append(others, sizeof others, "%s%s", others[0] != '\0' ? ", " : "", last);
    }
    if (others[0] != '\0' && wanted[0] != '\0')
        bpsr_fail(fault, BPSR_ERR_CONFIG,
                  "BPSR_RDMA_DEVICE is \"%.80s\", but the devices that libfabric can use are: %s",
                  wanted, others);
    else if (named_providers()[0] != '\0')
        bpsr_fail(fault, BPSR_ERR_CONFIG,
                  "DMLC_ENABLE_RDMA is on, but libfabric finds no RDMA device with FI_PROVIDER set "
                  "to \"%.80s\"; see what fi_info -t FI_EP_RDM lists, or unset DMLC_ENABLE_RDMA to "
                  "use TCP",
                  named_providers());
    else
        bpsr_fail(fault, BPSR_ERR_CONFIG,
                  "DMLC_ENABLE_RDMA is on, but libfabric finds no RDMA device; check ibv_devinfo, "
                  "that the device's interface has an address, and that a container has "
                  "/dev/infiniband, or unset it to use TCP");
    bpsr_text_tame(fault->text);
    return fault->status;
}

int bpsr_libfabric_choose(struct fi_info **chosen, const char *wanted,
                          const struct bpsr_address *near, struct bpsr_fault *fault) {
    struct fi_info *all = list_devices();
    const struct fi_info *best = NULL;
    enum fitness most = UNFIT;
    for (const struct fi_info *info = all; info != NULL; info = info->next) {
        enum fitness fitness = fitness_of(info, wanted, near);
        /* Every node must settle on one provider, whatever its addresses. */
        if (fitness > most && (best == NULL || strcmp(info->fabric_attr->prov_name,
                                                      best->fabric_attr->prov_name) == 0)) {
            best = info;
            most = fitness;
        }
    }
    int status = 0;
    if (best == NULL)
        status = explain_lack(all, wanted, fault);
    else if ((*chosen = loaded.calls.dupinfo(best)) == NULL)
        status = bpsr_fail(fault, BPSR_ERR_RESOURCE, "out of memory while choosing an RDMA device");
    /* A job on loopback must listen nowhere else, and software can listen anywhere. */
    else if (near != NULL && most == SAME_FAMILY && !is_hardware(best) &&
             best->src_addrlen >= near->length)
        memcpy((*chosen)->src_addr, &near->storage, near->length);
    if (all != NULL)
        loaded.calls.freeinfo(all);
    return status;
}

int bpsr_libfabric_find(struct bpsr_fabric_device *device, const char *wanted,
                        struct bpsr_fault *fault) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (loaded.error[0] != '\0')
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "DMLC_ENABLE_RDMA is on, but libfabric can't be loaded (%s); install it "
                         "(Debian's libfabric1), or unset DMLC_ENABLE_RDMA to use TCP",
                         loaded.error);
    struct bpsr_signals saved;
    struct fi_info *info = NULL;
    bpsr_signals_save(&saved);
    int status = bpsr_libfabric_choose(&info, wanted, NULL, fault);
    bpsr_signals_take_back(&saved);
    if (info == NULL)
        return status;
    bpsr_text_copy(device->provider, sizeof device->provider, info->fabric_attr->prov_name);
    bpsr_text_copy(device->name, sizeof device->name, info->domain_attr->name);
    device->is_hardware = is_hardware(info);
    loaded.calls.freeinfo(info);
    return 0;
}

#endif
