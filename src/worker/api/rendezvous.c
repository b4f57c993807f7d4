/* The calls by which ranks that have a store, or the like, agree on their job's scheduler, name and
 * secret. On callers' threads. */
#include "base/parse.h"
#include "worker/api/abi.h"
#include "worker/api/start.h"
#include "worker/session/arrangement.h"

struct bpsr_rendezvous {
    struct bpsr_settings settings;
    struct bpsr_introduction own;
    struct bpsr_key_pair keys;
    int64_t started_ns;
    bool is_used;
};

static int64_t deadline_of(const bpsr_rendezvous *self) {
    return self->started_ns + self->settings.join_timeout_ns;
}

/* ---- Introducing ---- */

static bool counts_other_machines(const struct bpsr_settings *settings) {
    const struct bpsr_launcher_view *torchrun = &settings->launchers[BPSR_TORCHRUN];
    return settings->machine_count > 1 || settings->machine_id > 0 ||
           (torchrun->local_size != BPSR_UNSET && torchrun->local_size != torchrun->size);
}

/* The daemons, the counts and the ports are for the job of all the launcher's ranks. */
static void forget_whole_job(struct bpsr_settings *settings) {
    settings->root_host[0] = settings->metrics[0] = '\0';
    settings->machine_count = settings->server_count = settings->min_size = BPSR_UNSET;
    settings->embedded_port = BPSR_UNSET;
    settings->force_distributed = 0;
}

static int prepare(bpsr_rendezvous *self, const bpsr_config *given,
                   const bpsr_rendezvous_options *given_options, struct bpsr_fault *fault) {
    struct bpsr_settings *settings = &self->settings;
    bpsr_rendezvous_options options;
    bpsr_config config;
    self->started_ns = bpsr_clock_ns();
    if (bpsr_abi_read(&options, sizeof options, given_options, sizeof(size_t),
                      "bpsr_rendezvous_options", fault) != 0 ||
        bpsr_config_load(&config, settings, given, fault) != 0)
        return fault->status;
    if (config.rank < 0 || config.rank >= config.size || config.size > BPSR_MAX_RANKS ||
        config.address != NULL || config.external_scheduler)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "a rendezvous needs a bpsr_config with a size of 1 to %d and a rank below "
                         "that, and with neither address nor external_scheduler",
                         BPSR_MAX_RANKS);
    if (options.timeout_ms != 0) {
        settings->join_timeout_ns = (int64_t)options.timeout_ms * BPSR_MILLISECOND;
        settings->has_rendezvous_timeout = true;
    }
    if (options.is_subset)
        forget_whole_job(settings);
    self->own = (struct bpsr_introduction){
        .rank = (uint32_t)config.rank,
        .size = (uint32_t)config.size,
        .host = bpsr_host_id(),
        .counts_other_machines = counts_other_machines(settings),
        .names_scheduler = settings->root_host[0] != '\0',
        .has_secret = settings->token[0] != '\0' || settings->launch_token[0] != '\0',
        .is_open = settings->open && settings->token[0] == '\0',
        .encrypts = settings->encrypt != 0,
    };
    if (!self->own.has_secret && bpsr_key_pair_make(&self->keys, fault) != 0)
        return fault->status;
    memcpy(self->own.public_key, self->keys.public_key, BPSR_SEALING_BYTES);
    char host[BPSR_TEXT_BYTES];
    int64_t ignored_port;
    if (config.size > 1 && options.store_host != NULL &&
        bpsr_parse_endpoint(options.store_host, host, sizeof host, &ignored_port))
        bpsr_addresses_add_host(&self->own.store, host, deadline_of(self));
    return 0;
}

int bpsr_rendezvous_create(bpsr_rendezvous **rendezvous, const bpsr_config *config,
                           const bpsr_rendezvous_options *options, void *introduction) {
    struct bpsr_fault *fault = bpsr_thread_fault();
    if (rendezvous != NULL)
        *rendezvous = NULL;
    if (rendezvous == NULL || introduction == NULL)
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT, "bpsr_rendezvous_create was given NULL");
    bpsr_rendezvous *self = calloc(1, sizeof *self);
    if (self == NULL)
        return bpsr_fail(fault, BPSR_ERR_RESOURCE, "out of memory while joining the job");
    int status = prepare(self, config, options, fault);
    if (status != 0) {
        bpsr_rendezvous_destroy(self);
        return status;
    }
    bpsr_introduction_write(introduction, &self->own);
    *rendezvous = self;
    return 0;
}

void bpsr_rendezvous_destroy(bpsr_rendezvous *rendezvous) {
    if (rendezvous != NULL)
        explicit_bzero(rendezvous, sizeof *rendezvous);
    free(rendezvous);
}

/* ---- What every rank does with the outcome ---- */

static int check_call(bpsr_rendezvous *self, bpsr_job **job, bool has_messages, bool hosts,
                      struct bpsr_fault *fault) {
    const char *call = hosts ? "bpsr_rendezvous_host" : "bpsr_rendezvous_join";
    if (job != NULL)
        *job = NULL;
    if (self == NULL || job == NULL || !has_messages) {
        bpsr_fail(fault, BPSR_ERR_ARGUMENT, "%s was given NULL", call);
    } else if (hosts != (self->own.rank == 0)) {
        bpsr_fail(fault, BPSR_ERR_ARGUMENT, "rank %u called %s; rank 0 hosts, and the others join",
                  self->own.rank, call);
    } else if (self->is_used) { /* Its keys may seal only one secret. */
        bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                  "%s was given a rendezvous that has been used; create another", call);
    } else {
        self->is_used = true;
        return 0;
    }
    return BPSR_ERR_ARGUMENT;
}

/* embedded is NULL for a job that uses the daemons, and secret if none is handed out. */
static int start(bpsr_rendezvous *self, bpsr_job **job, const struct bpsr_endpoint *embedded,
                 const char *nonce, const uint8_t *secret, struct bpsr_fault *fault) {
    struct bpsr_settings *settings = &self->settings;
    struct bpsr_identity identity;
    bpsr_config config = {.rank = (int32_t)self->own.rank, .size = (int32_t)self->own.size};
    bpsr_text_copy(settings->job_nonce, sizeof settings->job_nonce, nonce);
    for (size_t i = 0; secret != NULL && i < BPSR_SEALING_BYTES; i++)
        snprintf(settings->launch_token + 2 * i, 3, "%02x", secret[i]);
    settings->join_spent_ns =
        bpsr_min(bpsr_clock_ns() - self->started_ns, settings->join_timeout_ns);
    if (bpsr_identity_agree(&identity, &config, settings, embedded, fault) != 0)
        return fault->status;
    return bpsr_job_create(job, settings, &identity, NULL);
}

/* ---- Rank 0 ---- */

static size_t place_of(uint32_t rank) {
    return (size_t)rank * BPSR_RENDEZVOUS_BYTES;
}

static int read_introductions(const bpsr_rendezvous *self, struct bpsr_introduction *introductions,
                              const uint8_t *messages, struct bpsr_fault *fault) {
    introductions[0] = self->own;
    for (uint32_t rank = 1; rank < self->own.size; rank++) {
        if (bpsr_introduction_read(&introductions[rank], messages + place_of(rank), rank, fault) !=
            0)
            return fault->status;
    }
    return 0;
}

static int host(bpsr_rendezvous *self, bpsr_job **job,
                const struct bpsr_introduction *introductions, uint8_t *invitations,
                struct bpsr_fault *fault) {
    struct bpsr_arrangement arrangement;
    int status = bpsr_arrangement_make(&arrangement, introductions, &self->settings,
                                       deadline_of(self), fault);
    if (status == 0)
        status =
            start(self, job, arrangement.uses_daemons ? NULL : &arrangement.scheduler,
                  arrangement.nonce, arrangement.has_secret ? arrangement.secret : NULL, fault);
    if (status == 0)
        arrangement.scheduler.port = (*job)->identity.scheduler.port;
    for (uint32_t rank = 1; status == 0 && rank < self->own.size; rank++)
        status = bpsr_arrangement_invite(&arrangement, introductions, rank, &self->keys,
                                         invitations + place_of(rank), fault);
    explicit_bzero(&arrangement, sizeof arrangement);
    return status == 0 ? 0 : bpsr_job_abandon(job, status);
}

int bpsr_rendezvous_host(bpsr_rendezvous *rendezvous, bpsr_job **job, const void *introductions,
                         void *invitations) {
    struct bpsr_fault *fault = bpsr_thread_fault();
    int status =
        check_call(rendezvous, job, introductions != NULL && invitations != NULL, true, fault);
    if (status != 0)
        return status;
    uint32_t size = rendezvous->own.size;
    struct bpsr_introduction *all = calloc(size, sizeof *all);
    if (all == NULL)
        status = bpsr_fail(fault, BPSR_ERR_RESOURCE, "out of memory while joining the job");
    else if ((status = read_introductions(rendezvous, all, introductions, fault)) == 0)
        status = host(rendezvous, job, all, invitations, fault);
    free(all);
    memset(invitations, 0, BPSR_RENDEZVOUS_BYTES);
    for (uint32_t rank = 1; status != 0 && rank < size; rank++)
        bpsr_invitation_write((uint8_t *)invitations + place_of(rank),
                              &(struct bpsr_invitation){.refusal = *fault});
    return status;
}

/* ---- The other ranks ---- */

static void warn_unanswered(const bpsr_rendezvous *self, const struct bpsr_addresses *tried,
                            uint16_t port) {
    char hosts[256] = "";
    for (uint32_t i = 0; i < tried->count; i++)
        bpsr_text_append(hosts, sizeof hosts, "%s%s", i > 0 ? ", " : "",
                         bpsr_ip_text(&tried->ips[i]).text);
    struct bpsr_log log = bpsr_log_for(&self->settings, "bpsr");
    bpsr_log(&log, BPSR_LOG_WARNING,
             "rank 0 doesn't answer on port %u of %s, so this rank keeps trying the first; on rank "
             "0, BPSR_PORT chooses a port that a firewall lets through, and DMLC_NODE_HOST an "
             "address",
             port, hosts);
}

static void choose_candidate(const bpsr_rendezvous *self, struct bpsr_invitation *invitation) {
    /* Machines often have one address in common, such as that of Docker's bridge. */
    struct bpsr_addresses foreign = {0};
    for (uint32_t i = 0; i < invitation->candidates.count; i++) {
        if (!bpsr_ip_is_own(&invitation->candidates.ips[i]))
            bpsr_addresses_add(&foreign, &invitation->candidates.ips[i]);
    }
    const struct bpsr_addresses *list = foreign.count > 0 ? &foreign : &invitation->candidates;
    struct bpsr_endpoint *scheduler = &invitation->scheduler;
    const struct bpsr_ip *chosen =
        list->count == 1 ? list->ips : bpsr_addresses_try(list, scheduler->port, deadline_of(self));
    if (chosen == NULL)
        warn_unanswered(self, list, scheduler->port);
    bpsr_text_copy(scheduler->host, sizeof scheduler->host,
                   bpsr_ip_text(chosen != NULL ? chosen : list->ips).text);
}

static int accept_invitation(bpsr_rendezvous *self, bpsr_job **job,
                             struct bpsr_invitation *invitation, struct bpsr_fault *fault) {
    if (memcmp(invitation->guest_key, self->own.public_key, BPSR_SEALING_BYTES) != 0)
        return bpsr_fail(
            fault, BPSR_ERR_PROTOCOL,
            "rank %u was given an invitation that answers another introduction; pass on "
            "the one that rank 0 made for it",
            self->own.rank);
    if (invitation->uses_daemons)
        return start(self, job, NULL, invitation->nonce, NULL, fault);
    /* Anyone may have written the invitation, so its secret never replaces another. */
    uint8_t *secret =
        invitation->has_secret && !self->own.has_secret ? invitation->sealed_secret : NULL;
    if (secret != NULL && bpsr_secret_mask(secret, &self->keys, invitation->host_key, fault) != 0)
        return fault->status;
    if (invitation->candidates.count > 0)
        choose_candidate(self, invitation);
    return start(self, job, &invitation->scheduler, invitation->nonce, secret, fault);
}

int bpsr_rendezvous_join(bpsr_rendezvous *rendezvous, bpsr_job **job, const void *invitation) {
    struct bpsr_fault *fault = bpsr_thread_fault();
    struct bpsr_invitation read;
    int status = check_call(rendezvous, job, invitation != NULL, false, fault);
    if (status == 0)
        status = bpsr_invitation_read(&read, invitation, fault);
    if (status == 0)
        status = accept_invitation(rendezvous, job, &read, fault);
    explicit_bzero(&read, sizeof read);
    return status;
}
