/* What the double exports, and how it describes its devices. */
#include "double.h"

#include <signal.h>
#include <stdatomic.h>
#include <string.h>

static atomic_bool prepared_for_forks;

static void ignore(int number) {
    (void)number;
}

void take_over_signal(int number) {
    sigaction(number, &(struct sigaction){.sa_handler = ignore}, NULL);
}

__attribute__((constructor)) static void load(void) {
    take_over_signal(SIGINT);
}

int ibv_fork_init(void);

int ibv_fork_init(void) {
    prepared_for_forks = true;
    return 0;
}

bool forks_are_safe(void) {
    return prepared_for_forks;
}

uint32_t fi_version(void) {
    return FI_VERSION(1, 17);
}

const char *fi_strerror(int errnum) {
    return strerror(errnum);
}

/* ---- Descriptions ---- */

struct description {
    struct fi_info info;
    struct fi_tx_attr sending;
    struct fi_rx_attr receiving;
    struct fi_ep_attr endpoint;
    struct fi_domain_attr domain;
    struct fi_fabric_attr fabric;
};

struct fi_info *fi_dupinfo(const struct fi_info *info) {
    struct description *copy = allocate(sizeof *copy);
    if (info != NULL)
        *copy = *BPSR_CONTAINER(info, struct description, info);
    copy->info.next = NULL;
    copy->info.tx_attr = &copy->sending;
    copy->info.rx_attr = &copy->receiving;
    copy->info.ep_attr = &copy->endpoint;
    copy->info.domain_attr = &copy->domain;
    copy->info.fabric_attr = &copy->fabric;
    return &copy->info;
}

void fi_freeinfo(struct fi_info *info) {
    for (struct fi_info *next; info != NULL; info = next) {
        next = info->next;
        free(info);
    }
}

static struct fi_info *describe(const char *provider, const char *device, struct fi_info *next) {
    struct fi_info *info = fi_dupinfo(NULL);
    info->next = next;
    info->fabric_attr->prov_name = (char *)provider;
    info->domain_attr->name = (char *)device;
    info->ep_attr->type = FI_EP_RDM;
    info->ep_attr->max_msg_size = LARGEST_MESSAGE;
    return info;
}

static bool can_meet(const struct fi_info *hints) {
    int modes = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
    return hints->ep_attr->type == FI_EP_RDM && (hints->mode & FI_CONTEXT2) != 0 &&
           (hints->domain_attr->mr_mode & modes) == modes &&
           hints->domain_attr->data_progress != FI_PROGRESS_AUTO;
}

/* Software comes first, to be passed over. */
int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **info) {
    (void)node, (void)service, (void)flags;
    if (version > fi_version() || (hints != NULL && !can_meet(hints)))
        return -FI_ENODATA;
    static const char *const devices[] = {"double_3", "double_2", "double_1", "double_0"};
    *info = NULL;
    for (size_t i = 0; i < BPSR_COUNT(devices) && getenv("FABRIC_DOUBLE") != NULL; i++)
        *info = describe("efa", devices[i], *info);
    *info = describe("tcp", "lo", *info);
    return 0;
}

static int close_fabric(struct fid *fabric) {
    free(fabric);
    return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context) {
    static struct fi_ops basics = {.close = close_fabric};
    static struct fi_ops_fabric calls = {.domain = open_domain};
    (void)context;
    RULE(strncmp(attr->prov_name, "tcp", 3) != 0);
    *fabric = allocate(sizeof **fabric);
    **fabric = (struct fid_fabric){.fid.ops = &basics, .ops = &calls};
    return 0;
}
