#include "worker/session/arrangement.h"

#include <inttypes.h>

#include "reactor/random.h"
#include "reactor/socket.h"

static const char loopback[] = "127.0.0.1";

static bool is_remote(const struct bpsr_introduction *introductions, uint32_t rank) {
    return !bpsr_id_equal(introductions[rank].host, introductions[0].host);
}

static bool wants_daemons(const struct bpsr_introduction *introductions,
                          const struct bpsr_settings *settings) {
    bool is_wanted = settings->force_distributed || settings->min_size != BPSR_UNSET;
    for (uint32_t rank = 0; rank < introductions->size && introductions->size > 1; rank++)
        is_wanted |= introductions[rank].counts_other_machines || is_remote(introductions, rank);
    return is_wanted && introductions[0].names_scheduler;
}

static int refuse_flag(const char *name, bool is_set_here, uint32_t rank,
                       struct bpsr_fault *fault) {
    return bpsr_fail(fault, BPSR_ERR_CONFIG,
                     "rank 0 has %s=%d and rank %u %s=%d; give every node the same", name,
                     is_set_here, rank, name, !is_set_here);
}

/* Such a rank would otherwise fail alone, and the rest wait for it. */
static int check_ranks(const struct bpsr_introduction *introductions, bool uses_daemons,
                       struct bpsr_fault *fault) {
    const struct bpsr_introduction *own = &introductions[0];
    for (uint32_t rank = 1; rank < own->size; rank++) {
        const struct bpsr_introduction *other = &introductions[rank];
        if (other->size != own->size)
            return bpsr_fail(fault, BPSR_ERR_CONFIG,
                             "the number of ranks is %u on rank 0 but %u on rank %u; set it alike "
                             "everywhere",
                             own->size, other->size, rank);
        if (uses_daemons && !other->names_scheduler)
            return bpsr_fail(fault, BPSR_ERR_CONFIG,
                             "DMLC_PS_ROOT_URI is set on rank 0 but not on rank %u; set it on "
                             "every rank, or on none",
                             rank);
        if (!uses_daemons && other->has_secret != own->has_secret)
            return bpsr_fail(fault, BPSR_ERR_CONFIG,
                             "rank %u was given a token and rank %u wasn't; set BPSR_TOKEN or "
                             "BPSR_TOKEN_FILE on every rank, or on none",
                             own->has_secret ? 0 : rank, own->has_secret ? rank : 0);
        if (other->is_open != own->is_open)
            return refuse_flag("BPSR_OPEN", own->is_open, rank, fault);
        if (other->encrypts != own->encrypts)
            return refuse_flag("BPSR_ENCRYPT", own->encrypts, rank, fault);
    }
    return 0;
}

/* The one address of this machine's by which all the others have reached the store, or NULL. */
static const struct bpsr_ip *find_proven_address(const struct bpsr_introduction *introductions) {
    const struct bpsr_ip *found = NULL;
    for (uint32_t rank = 1; rank < introductions->size; rank++) {
        const struct bpsr_addresses *store = &introductions[rank].store;
        if (!is_remote(introductions, rank))
            continue;
        if (store->count != 1 || (found != NULL && !bpsr_addresses_have(store, found)))
            return NULL;
        found = store->ips;
    }
    return found != NULL && bpsr_ip_is_own(found) ? found : NULL;
}

static int take_interface(struct bpsr_endpoint *scheduler, const char *name,
                          struct bpsr_fault *fault) {
    struct bpsr_address address, like = {.storage.ss_family = AF_INET};
    char others[384];
    if (!bpsr_address_of_interface(&address, name, &like, others, sizeof others))
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "DMLC_INTERFACE is \"%s\", but the interfaces with an address are: %s",
                         name, others);
    bpsr_address_host(&address, scheduler->host, sizeof scheduler->host);
    return 0;
}

static int place_scheduler(struct bpsr_arrangement *arrangement,
                           const struct bpsr_introduction *introductions,
                           const struct bpsr_settings *settings, int64_t deadline_ns,
                           struct bpsr_fault *fault) {
    struct bpsr_endpoint *scheduler = &arrangement->scheduler;
    bool spans_hosts = false;
    for (uint32_t rank = 1; rank < introductions->size; rank++)
        spans_hosts |= is_remote(introductions, rank);
    if (spans_hosts && settings->embedded_port != BPSR_UNSET)
        scheduler->port = (uint16_t)settings->embedded_port;
    if (!spans_hosts || settings->node_host[0] != '\0') {
        bpsr_text_copy(scheduler->host, sizeof scheduler->host,
                       spans_hosts ? settings->node_host : loopback);
        return 0;
    }
    if (settings->interface[0] != '\0')
        return take_interface(scheduler, settings->interface, fault);
    const struct bpsr_ip *proven = find_proven_address(introductions);
    if (proven != NULL) {
        bpsr_text_copy(scheduler->host, sizeof scheduler->host, bpsr_ip_text(proven).text);
        return 0;
    }
    bpsr_addresses_add_own(&arrangement->own, &introductions[0].store, deadline_ns);
    if (arrangement->own.count == 0)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "the job spans machines, but rank 0 has only loopback addresses; set its "
                         "DMLC_NODE_HOST to one that the others can reach");
    return 0;
}

int bpsr_arrangement_make(struct bpsr_arrangement *arrangement,
                          const struct bpsr_introduction *introductions,
                          const struct bpsr_settings *settings, int64_t deadline_ns,
                          struct bpsr_fault *fault) {
    struct bpsr_id random;
    *arrangement =
        (struct bpsr_arrangement){.uses_daemons = wants_daemons(introductions, settings)};
    arrangement->has_secret = !arrangement->uses_daemons && !introductions[0].has_secret;
    if (check_ranks(introductions, arrangement->uses_daemons, fault) != 0)
        return fault->status;
    if (bpsr_random(&random, sizeof random) != 0 ||
        bpsr_random(arrangement->secret, sizeof arrangement->secret) != 0)
        return bpsr_fail(fault, BPSR_ERR_RESOURCE, "the system gives no random numbers");
    /* Rank 0's own nonce is only a label, since two attempts must never share a name. */
    snprintf(arrangement->nonce, sizeof arrangement->nonce, "%.64s%s%016" PRIx64 "%016" PRIx64,
             settings->job_nonce, settings->job_nonce[0] != '\0' ? "-" : "", random.high,
             random.low);
    bpsr_text_tame(arrangement->nonce);
    return arrangement->uses_daemons
               ? 0
               : place_scheduler(arrangement, introductions, settings, deadline_ns, fault);
}

/* The store's addresses come first if they are this machine's, and otherwise last, since one may
 * be forwarded to it. */
static void list_candidates(struct bpsr_addresses *candidates, const struct bpsr_addresses *own,
                            const struct bpsr_addresses *store) {
    for (uint32_t i = 0; i < store->count; i++) {
        if (bpsr_addresses_have(own, &store->ips[i]))
            bpsr_addresses_add(candidates, &store->ips[i]);
    }
    for (uint32_t i = 0; i < own->count; i++)
        bpsr_addresses_add(candidates, &own->ips[i]);
    for (uint32_t i = 0; i < store->count; i++)
        bpsr_addresses_add(candidates, &store->ips[i]);
}

int bpsr_arrangement_invite(const struct bpsr_arrangement *arrangement,
                            const struct bpsr_introduction *introductions, uint32_t rank,
                            const struct bpsr_key_pair *keys, void *message,
                            struct bpsr_fault *fault) {
    const struct bpsr_introduction *guest = &introductions[rank];
    struct bpsr_invitation invitation = {.uses_daemons = arrangement->uses_daemons,
                                         .scheduler = arrangement->scheduler,
                                         .has_secret = arrangement->has_secret};
    memcpy(invitation.guest_key, guest->public_key, BPSR_SEALING_BYTES);
    memcpy(invitation.host_key, keys->public_key, BPSR_SEALING_BYTES);
    bpsr_text_copy(invitation.nonce, sizeof invitation.nonce, arrangement->nonce);
    if (arrangement->own.count > 0 && is_remote(introductions, rank))
        list_candidates(&invitation.candidates, &arrangement->own, &guest->store);
    if (arrangement->has_secret) {
        memcpy(invitation.sealed_secret, arrangement->secret, BPSR_SEALING_BYTES);
        if (bpsr_secret_mask(invitation.sealed_secret, keys, guest->public_key, fault) != 0)
            return fault->status;
    }
    bpsr_invitation_write(message, &invitation);
    return 0;
}
