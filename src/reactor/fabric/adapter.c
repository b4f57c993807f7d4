#ifdef BPSR_HAS_RDMA

#include "reactor/fabric/adapter.h"

#include <errno.h>
#include <inttypes.h>
#include <rdma/fi_cm.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/text.h"
#include "reactor/fabric/locking.h"
#include "reactor/random.h"

enum {
    LARGE_MESSAGE_BYTES = 132 * 1024, /* Half of a lane's longest run, with its headers. */
    ENDPOINT_DESCRIPTORS = 16,
    HEADROOM_BYTES = 32 << 20,
};

struct peer {
    struct bpsr_map_node node;
    fi_addr_t address;
};

static int lack_of_descriptors(int wanted) {
    int fds[ENDPOINT_DESCRIPTORS], count = 0;
    while (count < wanted && (fds[count] = eventfd(0, EFD_CLOEXEC)) >= 0)
        count++;
    int error = count < wanted ? errno : 0;
    while (count > 0)
        close(fds[--count]);
    return error;
}

int bpsr_adapter_shortage(bool is_connecting) {
    void *room =
        mmap(NULL, HEADROOM_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED)
        return ENOMEM;
    munmap(room, HEADROOM_BYTES);
    return lack_of_descriptors(is_connecting);
}

/* A provider may turn any error of the system's into FI_EIO. */
int bpsr_adapter_explain(const struct bpsr_adapter *adapter, const char *deed, int result,
                         struct bpsr_fault *fault) {
    char advice[160] = "set FI_LOG_LEVEL=warn to learn more";
    const char *shortage = bpsr_shortage_text(lack_of_descriptors(ENDPOINT_DESCRIPTORS));
    if (shortage == NULL)
        shortage = bpsr_shortage_text(bpsr_adapter_shortage(false));
    if (result == -FI_ENOMEM && adapter->lockable_bytes != UINT64_MAX)
        bpsr_text_format(advice, sizeof advice,
                         "this node may lock only %" PRIu64
                         " KiB; raise ulimit -l by %d KiB for each further lane",
                         adapter->lockable_bytes >> 10, BPSR_CIRCUIT_LOCK_BYTES >> 10);
    return bpsr_fail(fault, BPSR_ERR_RESOURCE, "libfabric can't %s on %s (%s): %s; %s", deed,
                     adapter->info->domain_attr->name, adapter->info->fabric_attr->prov_name,
                     bpsr_libfabric()->strerror(-result), shortage != NULL ? shortage : advice);
}

/* ---- Opening ---- */

/* A provider that fails may leave a dangling pointer behind, so each is kept only on success. */
static int open_domain(struct bpsr_adapter *adapter) {
    struct fi_cq_attr attributes = {
        .size = BPSR_ADAPTER_MESSAGES, .format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_FD};
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_cq *queue;
    int result;
    if ((result = bpsr_libfabric()->fabric(adapter->info->fabric_attr, &fabric, NULL)) != 0)
        return result;
    adapter->fabric = fabric;
    if ((result = fi_domain(fabric, adapter->info, &domain, NULL)) != 0)
        return result;
    adapter->domain = domain;
    result = fi_cq_open(domain, &attributes, &queue, NULL);
    adapter->card.polls = result != 0 && !adapter->connects;
    attributes.wait_obj = FI_WAIT_NONE;
    if (adapter->card.polls)
        result = fi_cq_open(domain, &attributes, &queue, NULL);
    if (result == 0)
        adapter->queue = queue;
    return result;
}

static int open_listener(struct bpsr_adapter *adapter) {
    struct fi_eq_attr attributes = {.size = BPSR_ADAPTER_MESSAGES, .wait_obj = FI_WAIT_FD};
    struct fid_eq *events;
    struct fid_pep *listener;
    int result;
    /* Each connection's queues are locked too, and never hold more. */
    adapter->info->tx_attr->size = adapter->info->rx_attr->size = BPSR_FABRIC_MOST_WINDOW;
    if ((result = fi_eq_open(adapter->fabric, &attributes, &events, NULL)) != 0)
        return result;
    adapter->events = events;
    if ((result = fi_passive_ep(adapter->fabric, adapter->info, &listener, NULL)) != 0)
        return result;
    adapter->listener = listener;
    result = fi_pep_bind(listener, &events->fid, 0);
    return result != 0 ? result : fi_listen(listener);
}

static int open_shared_endpoint(struct bpsr_adapter *adapter) {
    struct fi_av_attr attributes = {.type = adapter->info->domain_attr->av_type};
    struct fid_av *addresses;
    struct fid_ep *endpoint;
    int result;
    if ((result = fi_av_open(adapter->domain, &attributes, &addresses, NULL)) != 0)
        return result;
    adapter->addresses = addresses;
    if ((result = fi_endpoint(adapter->domain, adapter->info, &endpoint, NULL)) != 0)
        return result;
    adapter->endpoint = endpoint;
    if ((result = fi_ep_bind(endpoint, &addresses->fid, 0)) != 0 ||
        (result = fi_ep_bind(endpoint, &adapter->queue->fid, FI_TRANSMIT | FI_RECV)) != 0)
        return result;
    return fi_enable(endpoint);
}

static int watch(struct bpsr_adapter *adapter, struct fid *queue) {
    int fd, result = fi_control(queue, FI_GETWAIT, &fd);
    struct epoll_event event = {.events = EPOLLIN};
    return result != 0 || epoll_ctl(adapter->wait_fd, EPOLL_CTL_ADD, fd, &event) == 0 ? result
                                                                                      : -errno;
}

static int open_wait(struct bpsr_adapter *adapter) {
    if (adapter->card.polls)
        return 0;
    if ((adapter->wait_fd = epoll_create1(EPOLL_CLOEXEC)) < 0)
        return -errno;
    int result = watch(adapter, &adapter->queue->fid);
    if (adapter->connects)
        return result != 0 ? result : watch(adapter, &adapter->events->fid);
    adapter->card.polls = result != 0;
    return 0;
}

static int open_objects(struct bpsr_adapter *adapter) {
    struct bpsr_fabric_card *card = &adapter->card;
    size_t length = BPSR_FABRIC_ADDRESS_BYTES;
    int result;
    adapter->connects = adapter->info->ep_attr->type == FI_EP_MSG;
    adapter->lockable_bytes =
        bpsr_device_is_hardware(adapter->info) ? bpsr_lockable_bytes() : UINT64_MAX;
    bpsr_text_copy(card->provider, sizeof card->provider, adapter->info->fabric_attr->prov_name);
    if ((result = open_domain(adapter)) != 0 ||
        (result = adapter->connects ? open_listener(adapter) : open_shared_endpoint(adapter)) !=
            0 ||
        (result = open_wait(adapter)) != 0)
        return result;
    result = fi_getname(adapter->connects ? &adapter->listener->fid : &adapter->endpoint->fid,
                        card->address, &length);
    card->address_bytes = (uint16_t)length;
    return result;
}

int bpsr_adapter_open(struct bpsr_adapter *adapter, const struct bpsr_fabric_wish *wish,
                      struct bpsr_fault *fault) {
    struct bpsr_signals saved;
    *adapter = (struct bpsr_adapter){.wait_fd = -1};
    bpsr_list_init(&adapter->messages);
    bpsr_map_init(&adapter->peers);
    bpsr_signals_save(&saved);
    int status = bpsr_device_choose(&adapter->info, wish, fault), result;
    if (status == 0 && (result = open_objects(adapter)) != 0)
        status = bpsr_adapter_explain(adapter, "open an endpoint", result, fault);
    bpsr_signals_take_back(&saved);
    return status;
}

int bpsr_adapter_prepare_to_wait(struct bpsr_adapter *adapter) {
    struct fid *queues[] = {&adapter->queue->fid, adapter->connects ? &adapter->events->fid : NULL};
    return fi_trywait(adapter->fabric, queues, adapter->connects ? 2 : 1);
}

/* ---- Buffers ---- */

bool bpsr_adapter_can_spare(const struct bpsr_adapter *adapter, size_t bytes) {
    return bpsr_locking_can_spare(adapter->lockable_bytes, bytes);
}

/* A shared endpoint puts a message into any circuit's buffer, so there all must be alike. */
uint32_t bpsr_adapter_message_bytes(const struct bpsr_adapter *adapter) {
    size_t least_bytes = (size_t)(BPSR_FABRIC_LEAST_WINDOW + 1) * LARGE_MESSAGE_BYTES;
    uint64_t most_bytes = (uint64_t)BPSR_MAX_CORES * BPSR_ADAPTER_MESSAGES * LARGE_MESSAGE_BYTES;
    bool is_large = adapter->connects ? bpsr_adapter_can_spare(adapter, least_bytes)
                                      : adapter->lockable_bytes / 2 >= most_bytes;
    size_t wanted = is_large ? LARGE_MESSAGE_BYTES : BPSR_SMALL_MESSAGE_BYTES;
    size_t largest = adapter->info->ep_attr->max_msg_size;
    return (uint32_t)(largest < wanted ? largest : wanted);
}

static size_t mapped_bytes(const struct bpsr_message *message) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    return (message->capacity + page - 1) / page * page;
}

static int register_buffer(struct bpsr_adapter *adapter, struct bpsr_message *message) {
    /* A provider may let anyone who has a send buffer's key read it. */
    uint64_t key = ++adapter->regions;
    if (adapter->info->domain_attr->mr_key_size >= sizeof key && bpsr_random(&key, sizeof key) != 0)
        return -FI_EIO;
    /* Whole pages that a forked child doesn't get, so that a fork never moves them. */
    size_t length = mapped_bytes(message);
    void *bytes = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED)
        return -errno;
    madvise(bytes, length, MADV_DONTFORK);
    message->bytes = bytes;
    int result =
        fi_mr_reg(adapter->domain, bytes, length, message->is_for_receiving ? FI_RECV : FI_SEND, 0,
                  key, 0, &message->region, NULL);
    if (result != 0)
        munmap(bytes, length);
    return result;
}

struct bpsr_message *bpsr_adapter_add_message(struct bpsr_adapter *adapter, size_t bytes,
                                              bool for_receiving, struct bpsr_fault *fault) {
    struct bpsr_message *message = malloc(sizeof *message);
    int result = -FI_ENOMEM;
    if (message != NULL) {
        *message = (struct bpsr_message){.capacity = bytes, .is_for_receiving = for_receiving};
        result = register_buffer(adapter, message);
    }
    if (result != 0) {
        free(message);
        bpsr_adapter_explain(adapter, "register memory", result, fault);
        return NULL;
    }
    bpsr_list_init(&message->node);
    bpsr_list_append(&adapter->messages, &message->sibling);
    adapter->message_count++;
    bpsr_locking_count((int64_t)mapped_bytes(message));
    return message;
}

void bpsr_adapter_drop_message(struct bpsr_adapter *adapter, struct bpsr_message *message) {
    bpsr_list_remove(&message->sibling);
    adapter->message_count--;
    bpsr_locking_count(-(int64_t)mapped_bytes(message));
    fi_close(&message->region->fid);
    munmap(message->bytes, mapped_bytes(message));
    free(message);
}

/* ---- Peers ---- */

static int refuse_address(const struct bpsr_adapter *adapter, struct bpsr_fault *fault) {
    return bpsr_fail(fault, BPSR_ERR_CONFIG,
                     "libfabric can't use its address from %s (%s); choose devices on one network "
                     "with BPSR_RDMA_DEVICE",
                     adapter->info->domain_attr->name, adapter->card.provider);
}

int bpsr_adapter_check_peer(const struct bpsr_adapter *adapter,
                            const struct bpsr_fabric_card *theirs, struct bpsr_fault *fault) {
    if (strcmp(theirs->provider, adapter->card.provider) != 0)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "its libfabric provider is %s and this node's is %s; give every node the "
                         "same FI_PROVIDER",
                         theirs->provider, adapter->card.provider);
    bool same_form = adapter->info->addr_format == FI_ADDR_STR ||
                     theirs->address_bytes == adapter->card.address_bytes;
    return same_form ? 0 : refuse_address(adapter, fault);
}

static struct bpsr_id id_of_address(const struct bpsr_fabric_card *card) {
    struct bpsr_id id = {0};
    for (size_t offset = 0; offset < card->address_bytes; offset += sizeof(uint64_t)) {
        uint64_t word;
        memcpy(&word, card->address + offset, sizeof word);
        id = bpsr_id_with_number(id, word);
    }
    return id;
}

/* Not every provider copes with an address that is inserted twice. */
int bpsr_adapter_add_peer(struct bpsr_adapter *adapter, const struct bpsr_fabric_card *theirs,
                          uint64_t *peer, struct bpsr_fault *fault) {
    struct bpsr_id id = id_of_address(theirs);
    struct bpsr_map_node *known = bpsr_map_find(&adapter->peers, id);
    if (known != NULL) {
        *peer = BPSR_CONTAINER(known, struct peer, node)->address;
        return 0;
    }
    struct peer *fresh = malloc(sizeof *fresh);
    if (fresh == NULL)
        return bpsr_adapter_explain(adapter, "add a peer", -FI_ENOMEM, fault);
    if (fi_av_insert(adapter->addresses, theirs->address, 1, &fresh->address, 0, NULL) != 1) {
        free(fresh);
        return refuse_address(adapter, fault);
    }
    fresh->node.id = id;
    bpsr_map_insert(&adapter->peers, &fresh->node);
    *peer = fresh->address;
    return 0;
}

/* ---- Closing ---- */

static void free_peer(struct bpsr_map_node *node) {
    free(BPSR_CONTAINER(node, struct peer, node));
}

#define CLOSE(object) ((object) == NULL || fi_close(&(object)->fid) == 0)

void bpsr_adapter_close(struct bpsr_adapter *adapter) {
    bpsr_map_destroy(&adapter->peers, free_peer);
    if (adapter->wait_fd >= 0)
        close(adapter->wait_fd);
    /* A device may write into the buffers of an endpoint that won't close, so those must stay. */
    if (!CLOSE(adapter->endpoint))
        return;
    (void)CLOSE(adapter->listener);
    BPSR_LIST_EACH_OF (struct bpsr_message, sibling, message, &adapter->messages)
        bpsr_adapter_drop_message(adapter, message);
    (void)CLOSE(adapter->addresses);
    (void)CLOSE(adapter->queue);
    (void)CLOSE(adapter->domain);
    (void)CLOSE(adapter->events);
    (void)CLOSE(adapter->fabric);
    if (adapter->info != NULL)
        bpsr_libfabric()->freeinfo(adapter->info);
}

#endif
