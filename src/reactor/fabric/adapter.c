#ifdef BPSR_HAS_RDMA

#include "reactor/fabric/adapter.h"

#include <errno.h>
#include <rdma/fi_cm.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/text.h"
#include "reactor/random.h"
#include "reactor/socket.h"

enum {
    MESSAGE_BYTES = 260 * 1024, /* A lane's longest run, with its headers. */
    QUEUE_ENTRIES = 1024,       /* Far more than are ever posted: verbs can't survive an overrun. */
    /* ofi_rxm moves a longer one in several steps, and can hang or crash if the connection ends
     * between them. */
    RXM_MESSAGE_BYTES = 16 * 1024 - 64,
    ENDPOINT_DESCRIPTORS = 16,
    HEADROOM_BYTES = 128 << 20, /* ofi_rxm asks for up to 80 MiB at once. */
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
static int explain(const struct bpsr_adapter *adapter, const char *deed, int result,
                   struct bpsr_fault *fault) {
    const char *shortage = bpsr_shortage_text(lack_of_descriptors(ENDPOINT_DESCRIPTORS));
    if (shortage == NULL)
        shortage = bpsr_shortage_text(bpsr_adapter_shortage(false));
    return bpsr_fail(fault, BPSR_ERR_RESOURCE, "libfabric can't %s on %s (%s): %s; %s", deed,
                     adapter->info->domain_attr->name, adapter->info->fabric_attr->prov_name,
                     bpsr_libfabric()->strerror(-result),
                     shortage != NULL ? shortage
                                      : "raise ulimit -l, or set FI_LOG_LEVEL=warn to learn more");
}

/* ---- Opening ---- */

/* There fi_trywait doesn't clear the descriptor, so a reactor would never sleep. */
static bool stays_readable(const struct bpsr_adapter *adapter) {
    return strcmp(adapter->info->fabric_attr->prov_name, "net") == 0 &&
           bpsr_libfabric()->version() < FI_VERSION(1, 18);
}

static int open_queue(struct bpsr_adapter *adapter) {
    struct fi_cq_attr attributes = {
        .size = QUEUE_ENTRIES, .format = FI_CQ_FORMAT_MSG, .wait_obj = FI_WAIT_FD};
    struct fid_cq *queue;
    int result = stays_readable(adapter) ? -FI_ENOSYS
                                         : fi_cq_open(adapter->domain, &attributes, &queue, NULL);
    adapter->card.polls =
        result != 0 || fi_control(&queue->fid, FI_GETWAIT, &adapter->wait_fd) != 0;
    attributes.wait_obj = FI_WAIT_NONE;
    if (result != 0)
        result = fi_cq_open(adapter->domain, &attributes, &queue, NULL);
    if (result == 0)
        adapter->queue = queue;
    return result;
}

/* A provider that fails may leave a dangling pointer behind, so each is kept only on success. */
static int open_objects(struct bpsr_adapter *adapter) {
    struct fi_av_attr attributes = {.type = adapter->info->domain_attr->av_type};
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *addresses;
    struct fid_ep *endpoint;
    int result;
    if ((result = bpsr_libfabric()->fabric(adapter->info->fabric_attr, &fabric, NULL)) != 0)
        return result;
    adapter->fabric = fabric;
    if ((result = fi_domain(fabric, adapter->info, &domain, NULL)) != 0)
        return result;
    adapter->domain = domain;
    if ((result = fi_av_open(domain, &attributes, &addresses, NULL)) != 0)
        return result;
    adapter->addresses = addresses;
    if ((result = open_queue(adapter)) != 0 ||
        (result = fi_endpoint(domain, adapter->info, &endpoint, NULL)) != 0)
        return result;
    adapter->endpoint = endpoint;
    if ((result = fi_ep_bind(endpoint, &addresses->fid, 0)) != 0 ||
        (result = fi_ep_bind(endpoint, &adapter->queue->fid, FI_TRANSMIT | FI_RECV)) != 0)
        return result;
    return fi_enable(endpoint);
}

static int write_card(struct bpsr_adapter *adapter) {
    struct bpsr_fabric_card *card = &adapter->card;
    size_t largest = adapter->info->ep_attr->max_msg_size, length = BPSR_FABRIC_ADDRESS_BYTES;
    int result = fi_getname(&adapter->endpoint->fid, card->address, &length);
    card->address_bytes = (uint16_t)length;
    bpsr_text_copy(card->provider, sizeof card->provider, adapter->info->fabric_attr->prov_name);
    uint32_t wanted = strstr(card->provider, "ofi_rxm") != NULL ? RXM_MESSAGE_BYTES : MESSAGE_BYTES;
    card->message_bytes = largest < wanted ? (uint32_t)largest : wanted;
    return result;
}

int bpsr_adapter_open(struct bpsr_adapter *adapter, const char *wanted,
                      const struct bpsr_address *near, struct bpsr_fault *fault) {
    struct bpsr_signals saved;
    bpsr_map_init(&adapter->peers);
    bpsr_signals_save(&saved);
    int status = bpsr_libfabric_choose(&adapter->info, wanted, near, fault), result;
    if (status == 0 &&
        ((result = open_objects(adapter)) != 0 || (result = write_card(adapter)) != 0))
        status = explain(adapter, "open an endpoint", result, fault);
    bpsr_signals_take_back(&saved);
    return status;
}

/* ---- Buffers and peers ---- */

static size_t buffer_bytes(const struct bpsr_adapter *adapter) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    return (adapter->card.message_bytes + page - 1) / page * page;
}

static int register_buffer(struct bpsr_adapter *adapter, struct bpsr_message *message) {
    /* ofi_rxm lets anyone who has a send buffer's key read it. */
    uint64_t key = ++adapter->regions;
    if (adapter->info->domain_attr->mr_key_size >= sizeof key && bpsr_random(&key, sizeof key) != 0)
        return -FI_EIO;
    /* Whole pages that a forked child doesn't get, so that a fork never moves them. */
    size_t length = buffer_bytes(adapter);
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

struct bpsr_message *bpsr_adapter_add_message(struct bpsr_adapter *adapter, bool for_receiving,
                                              struct bpsr_fault *fault) {
    struct bpsr_message *message = calloc(1, sizeof *message);
    int result = -FI_ENOMEM;
    if (message != NULL) {
        message->is_for_receiving = for_receiving;
        result = register_buffer(adapter, message);
    }
    if (result != 0) {
        free(message);
        explain(adapter, "register memory", result, fault);
        return NULL;
    }
    message->older = adapter->newest;
    return adapter->newest = message;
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
    if (strcmp(theirs->provider, adapter->card.provider) != 0)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "its libfabric provider is %s and this node's is %s; give every node the "
                         "same FI_PROVIDER",
                         theirs->provider, adapter->card.provider);
    struct bpsr_id id = id_of_address(theirs);
    struct bpsr_map_node *known = bpsr_map_find(&adapter->peers, id);
    if (known != NULL) {
        *peer = BPSR_CONTAINER(known, struct peer, node)->address;
        return 0;
    }
    struct peer *fresh = malloc(sizeof *fresh);
    if (fresh == NULL)
        return explain(adapter, "add a peer", -FI_ENOMEM, fault);
    bool same_form = adapter->info->addr_format == FI_ADDR_STR ||
                     theirs->address_bytes == adapter->card.address_bytes;
    if (!same_form ||
        fi_av_insert(adapter->addresses, theirs->address, 1, &fresh->address, 0, NULL) != 1) {
        free(fresh);
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "libfabric can't use its address from %s (%s); choose devices on one "
                         "network with BPSR_RDMA_DEVICE",
                         adapter->info->domain_attr->name, adapter->card.provider);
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
    /* A device may write into the buffers of an endpoint that won't close, so those must stay. */
    if (!CLOSE(adapter->endpoint))
        return;
    for (struct bpsr_message *message = adapter->newest; message != NULL; message = message->older)
        (void)CLOSE(message->region);
    (void)CLOSE(adapter->addresses);
    (void)CLOSE(adapter->queue);
    (void)CLOSE(adapter->domain);
    (void)CLOSE(adapter->fabric);
    /* Only now, since a domain may keep a closed region in its cache. */
    for (struct bpsr_message *message; (message = adapter->newest) != NULL; free(message)) {
        adapter->newest = message->older;
        munmap(message->bytes, buffer_bytes(adapter));
    }
    if (adapter->info != NULL)
        bpsr_libfabric()->freeinfo(adapter->info);
}

#endif
