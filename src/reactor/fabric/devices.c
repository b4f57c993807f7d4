#ifdef BPSR_HAS_RDMA

#include "reactor/fabric/devices.h"

#include <ifaddrs.h>
#include <netinet/in.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/host.h"
#include "base/text.h"

enum {
    MOST_CANDIDATES = 64
};

/* ---- What there is ---- */

/* Whether the first word of name, such as "verbs;ofi_rxd", is in the list. */
static bool is_listed(const char *name, const char *list) {
    size_t length = strcspn(name, ";");
    while (*list != '\0') {
        size_t listed = strcspn(list, ",;");
        if (listed == length && bpsr_text_same_start(list, name, length))
            return true;
        list += listed + (list[listed] != '\0');
    }
    return false;
}

bool bpsr_device_is_hardware(const struct fi_info *device) {
    return is_listed(device->fabric_attr->prov_name, "verbs,efa");
}

/* Not from the settings, because libfabric reads the real environment. */
static const char *named_providers(void) {
    const char *names = getenv("FI_PROVIDER");
    return names != NULL ? names : "";
}

static bool is_allowed(const struct fi_info *info) {
    const char *names = named_providers(), *provider = info->fabric_attr->prov_name;
    /* This layer over connections copies every byte again, locks tens of MiB, and frees memory that
     * it still uses if it closes with a message unread. */
    if (strstr(provider, "ofi_rxm") != NULL)
        return false;
    /* The exception is all that verbs offers while its interface has no address. */
    if (bpsr_device_is_hardware(info))
        return strstr(provider, "ofi_rxd") == NULL || strstr(names, "ofi_rxd") != NULL;
    return names[0] != '^' && is_listed(provider, names);
}

static struct fi_info *list_of_type(enum fi_ep_type type) {
    struct fi_info *hints = bpsr_libfabric()->dupinfo(NULL), *all = NULL;
    if (hints == NULL)
        return NULL;
    hints->caps = FI_MSG;
    hints->mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA;
    hints->ep_attr->type = type;
    /* Order isn't relied on. Asking for it passes over EFA's bare form, with its tiny messages. */
    hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
    hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    if (bpsr_libfabric()->getinfo(bpsr_libfabric_version(), NULL, NULL, 0, hints, &all) != 0)
        all = NULL;
    bpsr_libfabric()->freeinfo(hints);
    return all;
}

/* Those that make connections come first. EFA makes none. */
static struct fi_info *list_devices(void) {
    struct fi_info *all = list_of_type(FI_EP_MSG), **end = &all;
    while (*end != NULL)
        end = &(*end)->next;
    *end = list_of_type(FI_EP_RDM);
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

/* ---- The network ---- */

enum fitness {
    UNFIT,
    ELSEWHERE,
    SAME_FAMILY,
    SAME_ADDRESS,
};

static enum fitness fitness_of(const struct fi_info *info, const struct bpsr_fabric_wish *wish) {
    struct bpsr_address source;
    char ours[64], theirs[64];
    if (!is_allowed(info) || info->ep_attr->max_msg_size < BPSR_FABRIC_SMALLEST_MESSAGE_BYTES ||
        (wish->names[0] != '\0' && !is_listed(info->domain_attr->name, wish->names)))
        return UNFIT;
    if (wish->address.length == 0 || !source_of(info, &source))
        return ELSEWHERE;
    if (source.storage.ss_family != wish->address.storage.ss_family)
        return bpsr_device_is_hardware(info) ? ELSEWHERE : UNFIT;
    bpsr_address_host(&wish->address, ours, sizeof ours);
    bpsr_address_host(&source, theirs, sizeof theirs);
    return strcmp(ours, theirs) == 0 ? SAME_ADDRESS : SAME_FAMILY;
}

static bool are_alike(const struct fi_info *a, const struct fi_info *b) {
    return strcmp(a->fabric_attr->prov_name, b->fabric_attr->prov_name) == 0 &&
           a->ep_attr->type == b->ep_attr->type;
}

/* Every node must settle on one provider, whatever its addresses. */
static const struct fi_info *find_fittest(const struct fi_info *all,
                                          const struct bpsr_fabric_wish *wish) {
    const struct fi_info *best = NULL;
    enum fitness most = UNFIT;
    for (const struct fi_info *info = all; info != NULL; info = info->next) {
        enum fitness fitness = fitness_of(info, wish);
        if (fitness > most && (best == NULL || are_alike(info, best))) {
            best = info;
            most = fitness;
        }
    }
    return best;
}

static bool is_in_subnet(const struct bpsr_address *address, const struct ifaddrs *interface) {
    const struct sockaddr *own = interface->ifa_addr, *mask = interface->ifa_netmask;
    if (own == NULL || mask == NULL || own->sa_family != address->storage.ss_family)
        return false;
    bool is_old = own->sa_family == AF_INET;
    size_t start =
        is_old ? offsetof(struct sockaddr_in, sin_addr) : offsetof(struct sockaddr_in6, sin6_addr);
    size_t end = start + (is_old ? sizeof(struct in_addr) : sizeof(struct in6_addr));
    uint8_t difference = 0;
    for (size_t i = start; i < end; i++)
        difference |= (((const uint8_t *)&address->storage)[i] ^ ((const uint8_t *)own)[i]) &
                      ((const uint8_t *)mask)[i];
    /* Every interface has the same link-local prefix. */
    return difference == 0 && (is_old || ((const struct sockaddr_in6 *)own)->sin6_scope_id == 0);
}

/* A machine's other cards may lead to its storage. Those that the user names are taken on trust. */
static bool share_a_network(const struct fi_info *a, const struct fi_info *b, bool are_named,
                            const struct ifaddrs *interfaces) {
    struct bpsr_address first, second;
    if (!source_of(a, &first) || !source_of(b, &second))
        return a->addr_format == b->addr_format;
    if (are_named)
        return first.storage.ss_family == second.storage.ss_family;
    for (const struct ifaddrs *each = interfaces; each != NULL; each = each->ifa_next) {
        if (is_in_subnet(&first, each) && is_in_subnet(&second, each))
            return true;
    }
    return false;
}

/* ---- Nearness ---- */

struct candidates {
    const struct fi_info *all[MOST_CANDIDATES];
    uint32_t count;
};

static void add_candidate(struct candidates *candidates, const struct fi_info *info) {
    for (uint32_t i = 0; i < candidates->count; i++) {
        if (strcmp(candidates->all[i]->domain_attr->name, info->domain_attr->name) == 0)
            return;
    }
    if (candidates->count < MOST_CANDIDATES)
        candidates->all[candidates->count++] = info;
}

/* EFA's domains are named after their devices, with "-rdm". */
static bool is_near(const struct fi_info *info) {
    const char *name = info->domain_attr->name, *suffix = strstr(name, "-rdm");
    char path[160];
    bpsr_text_format(path, sizeof path, "/sys/class/infiniband/%.*s/device/local_cpulist",
                     (int)(suffix != NULL ? (size_t)(suffix - name) : strlen(name)), name);
    return bpsr_host_allows_any_cpu_in(path);
}

static const struct fi_info *take_turn(const struct fi_info *all, const struct fi_info *fittest,
                                       const struct bpsr_fabric_wish *wish) {
    struct candidates near = {0}, far = {0};
    struct ifaddrs *interfaces;
    if (getifaddrs(&interfaces) != 0)
        return fittest;
    for (const struct fi_info *info = all; info != NULL; info = info->next) {
        bool is_same = strcmp(info->domain_attr->name, fittest->domain_attr->name) == 0;
        if (is_same || (fitness_of(info, wish) != UNFIT && are_alike(info, fittest) &&
                        share_a_network(info, fittest, wish->names[0] != '\0', interfaces)))
            add_candidate(is_near(info) ? &near : &far, is_same ? fittest : info);
    }
    freeifaddrs(interfaces);
    const struct candidates *best = near.count > 0 ? &near : &far;
    return best->count > 0 ? best->all[wish->turn % best->count] : fittest;
}

/* ---- Choosing ---- */

static int explain_lack(const struct fi_info *all, const char *wanted, struct bpsr_fault *fault) {
    static const struct bpsr_fabric_wish any = {.names = ""};
    char others[256] = "";
    const char *last = "";
    for (const struct fi_info *info = all; info != NULL; info = info->next) {
        if (fitness_of(info, &any) != UNFIT && strcmp(last, info->domain_attr->name) != 0 &&
            strstr(others, last = info->domain_attr->name) == NULL)
            bpsr_text_append(others, sizeof others, "%s%s", others[0] != '\0' ? ", " : "", last);
    }
    if (others[0] != '\0' && wanted[0] != '\0')
        bpsr_fail(fault, BPSR_ERR_CONFIG,
                  "BPSR_RDMA_DEVICE is \"%.80s\", but the devices that libfabric can use are: %s",
                  wanted, others);
    else if (strstr(named_providers(), "ofi_rxm") != NULL)
        bpsr_fail(fault, BPSR_ERR_CONFIG,
                  "FI_PROVIDER is \"%.80s\", but bpsr makes its own connections; leave ofi_rxm out "
                  "of it",
                  named_providers());
    else if (named_providers()[0] != '\0')
        bpsr_fail(fault, BPSR_ERR_CONFIG,
                  "DMLC_ENABLE_RDMA is on, but libfabric finds no RDMA device with FI_PROVIDER set "
                  "to \"%.80s\"; see what fi_info lists, or unset DMLC_ENABLE_RDMA to "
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

int bpsr_device_choose(struct fi_info **chosen, const struct bpsr_fabric_wish *wish,
                       struct bpsr_fault *fault) {
    /* A search opens every device, which is too slow for a reactor. */
    static struct fi_info *_Atomic kept;
    struct fi_info *known = kept, *all = known != NULL ? known : list_devices();
    const struct fi_info *best = find_fittest(all, wish);
    bool is_hardware = best != NULL && bpsr_device_is_hardware(best);
    if (is_hardware)
        best = take_turn(all, best, wish);
    int status = 0;
    if (best == NULL)
        status = explain_lack(all, wish->names, fault);
    else if ((*chosen = bpsr_libfabric()->dupinfo(best)) == NULL)
        status = bpsr_fail(fault, BPSR_ERR_RESOURCE, "out of memory while choosing an RDMA device");
    /* A job on loopback must listen nowhere else, and software can listen anywhere. */
    else if (!is_hardware && fitness_of(best, wish) == SAME_FAMILY &&
             best->src_addrlen >= wish->address.length)
        memcpy((*chosen)->src_addr, &wish->address.storage, wish->address.length);
    if (known == NULL && all != NULL &&
        (best == NULL || !atomic_compare_exchange_strong(&kept, &known, all)))
        bpsr_libfabric()->freeinfo(all);
    return status;
}

#endif
