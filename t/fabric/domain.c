/* A domain of the double's, with at most one of each object in it. */
#include "double.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

enum {
    MOST_PEERS = 256,
    DEPTH = 24, /* Of sends. */
    REFUSALS = 3,
    ADDRESS_BYTES = offsetof(struct sockaddr_un, sun_path) + 6, /* As the kernel chooses them. */
};

struct request {
    struct bpsr_list node;
    void *context, *bytes;
    size_t length;
    fi_addr_t peer;
    int error;
};

struct domain {
    struct fid_domain domain;
    struct fid_av addresses;
    struct fid_cq queue;
    struct fid_ep endpoint;
    pthread_t thread;
    int objects, socket;
    bool enabled;
    unsigned seed;
    struct peer {
        struct sockaddr_un address;
        int refusals;
    } peers[MOST_PEERS];
    size_t peer_count, send_count;
    struct bpsr_list sends, receives, completions;
};

struct region {
    struct fid_mr region;
    struct domain *domain;
    const char *bytes;
    size_t length;
    uint64_t access;
};

static struct domain *enter(struct domain *domain) {
    RULE(pthread_equal(domain->thread, pthread_self()));
    return domain;
}

#define DOMAIN_OF(pointer, member) enter(BPSR_CONTAINER(pointer, struct domain, member))

static struct request *request_of(struct bpsr_list *node) {
    return BPSR_CONTAINER(node, struct request, node);
}

/* ---- Memory ---- */

static bool is_in_use(const struct region *region, struct bpsr_list *requests) {
    BPSR_LIST_EACH (node, requests) {
        if (request_of(node)->bytes == region->bytes)
            return true;
    }
    return false;
}

static int close_region(struct fid *fid) {
    struct region *region = BPSR_CONTAINER(fid, struct region, region.fid);
    struct domain *domain = enter(region->domain);
    RULE(!domain->enabled ||
         !(is_in_use(region, &domain->sends) || is_in_use(region, &domain->receives) ||
           is_in_use(region, &domain->completions)));
    RULE(syscall(SYS_munlock, region->bytes, region->length) == 0);
    region->domain->objects--;
    free(region);
    return 0;
}

static int register_memory(struct fid *fid, const void *bytes, size_t length, uint64_t access,
                           uint64_t offset, uint64_t key, uint64_t flags, struct fid_mr **opened,
                           void *context) {
    static struct fi_ops basics = {.close = close_region};
    (void)offset, (void)key, (void)flags, (void)context;
    RULE(forks_are_safe() && (uintptr_t)bytes % 4096 == 0 && length % 4096 == 0);
    /* Sanitizers make mlock itself do nothing. */
    if (syscall(SYS_mlock, bytes, length) != 0)
        return -FI_ENOMEM;
    struct region *region = allocate(sizeof *region);
    *region = (struct region){{.fid.ops = &basics, .mem_desc = region},
                              DOMAIN_OF(fid, domain.fid),
                              bytes,
                              length,
                              access};
    region->domain->objects++;
    *opened = &region->region;
    return 0;
}

/* ---- Moving messages ---- */

static struct request *new_request(struct domain *domain, const char *bytes, size_t length,
                                   const struct region *region, uint64_t access, void *context) {
    RULE(domain->enabled && length <= LARGEST_MESSAGE);
    RULE(region != NULL && region->domain == domain && (region->access & access) != 0);
    RULE(bytes >= region->bytes && bytes + length <= region->bytes + region->length);
    struct request *request = allocate(sizeof *request);
    *request = (struct request){.context = context, .bytes = (void *)bytes, .length = length};
    memset(context, 0xdb, sizeof(struct fi_context2));
    return request;
}

static ssize_t post_receive(struct fid_ep *endpoint, void *bytes, size_t length, void *region,
                            fi_addr_t source, void *context) {
    struct domain *domain = DOMAIN_OF(endpoint, endpoint);
    RULE(source == FI_ADDR_UNSPEC);
    bpsr_list_append(&domain->receives,
                     &new_request(domain, bytes, length, region, FI_RECV, context)->node);
    memset(bytes, 0xdb, length < 64 ? length : 64);
    return 0;
}

static ssize_t post_send(struct fid_ep *endpoint, const void *bytes, size_t length, void *region,
                         fi_addr_t peer, void *context) {
    struct domain *domain = DOMAIN_OF(endpoint, endpoint);
    RULE(peer < domain->peer_count);
    if (domain->peers[peer].refusals < REFUSALS || domain->send_count == DEPTH) {
        domain->peers[peer].refusals++;
        return -FI_EAGAIN;
    }
    struct request *request = new_request(domain, bytes, length, region, FI_SEND, context);
    request->peer = peer;
    domain->send_count++;
    bpsr_list_append(rand_r(&domain->seed) % 2 ? &domain->sends : domain->sends.next,
                     &request->node);
    return 0;
}

static void complete(struct domain *domain, struct request *request) {
    bpsr_list_remove(&request->node);
    bpsr_list_append(&domain->completions, &request->node);
}

/* A send to an endpoint that has gone never completes. */
static void progress(struct domain *domain) {
    BPSR_LIST_EACH (node, &domain->sends) {
        struct request *send = request_of(node);
        if (access("fabric-failing", F_OK) == 0)
            send->error = FI_EIO;
        else if (access("fabric-down", F_OK) != 0 &&
                 sendto(domain->socket, send->bytes, send->length, 0,
                        (struct sockaddr *)&domain->peers[send->peer].address, ADDRESS_BYTES) < 0)
            continue;
        domain->send_count--;
        complete(domain, send);
    }
    BPSR_LIST_EACH (node, &domain->receives) {
        struct request *receive = request_of(node);
        ssize_t length = recv(domain->socket, receive->bytes, receive->length, MSG_TRUNC);
        if (length < 0)
            break;
        receive->error = (size_t)length > receive->length ? FI_ETRUNC : 0;
        receive->length = (size_t)length;
        complete(domain, receive);
    }
}

/* ---- The queue ---- */

static ssize_t read_queue(struct fid_cq *queue, void *out, size_t most) {
    struct domain *domain = DOMAIN_OF(queue, queue);
    struct fi_cq_msg_entry *entries = out;
    ssize_t count = 0;
    progress(domain);
    BPSR_LIST_EACH (node, &domain->completions) {
        struct request *request = request_of(node);
        if (request->error != 0 || (size_t)count == most)
            return count > 0 ? count : -FI_EAVAIL;
        entries[count++] =
            (struct fi_cq_msg_entry){.op_context = request->context, .len = request->length};
        bpsr_list_remove(node);
        free(request);
    }
    return count > 0 ? count : -FI_EAGAIN;
}

static ssize_t read_error(struct fid_cq *queue, struct fi_cq_err_entry *entry, uint64_t flags) {
    struct bpsr_list *node = bpsr_list_pop(&DOMAIN_OF(queue, queue)->completions);
    (void)flags;
    RULE(node != NULL && request_of(node)->error != 0 && entry->err_data_size == 0);
    entry->op_context = request_of(node)->context;
    entry->err = request_of(node)->error;
    free(request_of(node));
    return 1;
}

static int close_part(struct fid *fid) {
    struct domain *domain = enter(fid->context);
    RULE(!domain->enabled);
    domain->objects--;
    return 0;
}

static int open_queue(struct fid_domain *parent, struct fi_cq_attr *attributes,
                      struct fid_cq **opened, void *context) {
    static struct fi_ops basics = {.close = close_part};
    static struct fi_ops_cq calls = {.read = read_queue, .readerr = read_error};
    struct domain *domain = DOMAIN_OF(parent, domain);
    (void)context;
    RULE(attributes->format == FI_CQ_FORMAT_MSG);
    if (attributes->wait_obj != FI_WAIT_NONE)
        return -FI_ENOSYS;
    domain->queue = (struct fid_cq){{.context = domain, .ops = &basics}, &calls};
    domain->objects++;
    *opened = &domain->queue;
    return 0;
}

/* ---- Addresses ---- */

static int insert_address(struct fid_av *addresses, const void *address, size_t count,
                          fi_addr_t *number, uint64_t flags, void *context) {
    struct domain *domain = DOMAIN_OF(addresses, addresses);
    (void)flags, (void)context;
    RULE(count == 1 && domain->peer_count < MOST_PEERS);
    for (size_t i = 0; i < domain->peer_count; i++)
        RULE(memcmp(&domain->peers[i].address, address, ADDRESS_BYTES) != 0);
    memcpy(&domain->peers[ *number = domain->peer_count++].address, address, ADDRESS_BYTES);
    return 1;
}

static int open_addresses(struct fid_domain *parent, struct fi_av_attr *attributes,
                          struct fid_av **opened, void *context) {
    static struct fi_ops basics = {.close = close_part};
    static struct fi_ops_av calls = {.insert = insert_address};
    struct domain *domain = DOMAIN_OF(parent, domain);
    (void)attributes, (void)context;
    domain->addresses = (struct fid_av){{.context = domain, .ops = &basics}, &calls};
    domain->objects++;
    *opened = &domain->addresses;
    return 0;
}

/* ---- The endpoint ---- */

static int get_name(struct fid *fid, void *address, size_t *length) {
    struct domain *domain = DOMAIN_OF(fid, endpoint.fid);
    RULE(domain->enabled && *length >= ADDRESS_BYTES);
    *length = ADDRESS_BYTES;
    return getsockname(domain->socket, (struct sockaddr *)address, &(socklen_t){ADDRESS_BYTES});
}

static int bind_part(struct fid *fid, struct fid *part, uint64_t flags) {
    (void)flags;
    RULE(part->context == DOMAIN_OF(fid, endpoint.fid));
    return 0;
}

static int enable(struct fid *fid, int command, void *argument) {
    (void)argument;
    RULE(command == FI_ENABLE);
    DOMAIN_OF(fid, endpoint.fid)->enabled = true;
    return 0;
}

static int close_endpoint(struct fid *fid) {
    struct domain *domain = DOMAIN_OF(fid, endpoint.fid);
    struct bpsr_list *lists[] = {&domain->sends, &domain->receives, &domain->completions};
    for (size_t i = 0; i < BPSR_COUNT(lists); i++) {
        BPSR_LIST_EACH (node, lists[i])
            free(request_of(node));
    }
    domain->enabled = false;
    domain->objects--;
    return 0;
}

static int open_endpoint(struct fid_domain *parent, struct fi_info *info, struct fid_ep **opened,
                         void *context) {
    static struct fi_ops basics = {.close = close_endpoint, .bind = bind_part, .control = enable};
    static struct fi_ops_cm naming = {.getname = get_name};
    static struct fi_ops_msg messages = {.recv = post_receive, .send = post_send};
    struct domain *domain = DOMAIN_OF(parent, domain);
    (void)info, (void)context;
    const char *state = getenv("FABRIC_DOUBLE");
    if (state != NULL && strcmp(state, "broken") == 0)
        return -FI_EINVAL;
    take_over_signal(SIGTERM);
    domain->endpoint = (struct fid_ep){.fid.ops = &basics, .cm = &naming, .msg = &messages};
    domain->objects++;
    *opened = &domain->endpoint;
    return 0;
}

/* ---- The domain ---- */

static int close_domain(struct fid *fid) {
    struct domain *domain = DOMAIN_OF(fid, domain.fid);
    RULE(domain->objects == 0);
    close(domain->socket);
    free(domain);
    return 0;
}

int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **opened,
                void *context) {
    static struct fi_ops basics = {.close = close_domain};
    static struct fi_ops_mr memory = {.reg = register_memory};
    static struct fi_ops_domain calls = {
        .av_open = open_addresses, .cq_open = open_queue, .endpoint = open_endpoint};
    (void)fabric, (void)info, (void)context;
    struct domain *domain = allocate(sizeof *domain);
    domain->domain = (struct fid_domain){.fid.ops = &basics, .ops = &calls, .mr = &memory};
    domain->thread = pthread_self();
    bpsr_list_init(&domain->sends);
    bpsr_list_init(&domain->receives);
    bpsr_list_init(&domain->completions);
    domain->socket = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (domain->socket < 0 ||
        bind(domain->socket, &(struct sockaddr){.sa_family = AF_UNIX}, sizeof(sa_family_t)) != 0) {
        int error = errno;
        close_domain(&domain->domain.fid);
        return -error;
    }
    *opened = &domain->domain;
    return 0;
}
