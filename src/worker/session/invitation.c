#include "worker/session/invitation.h"

#include "net/wire.h"

/* Every version's messages begin with this. */
struct heading {
    char kind[8];
    uint32_t version;
};

static const struct heading introduction_heading = {"bpsr-hi", BPSR_PROTOCOL_VERSION};
static const struct heading invitation_heading = {"bpsr-in", BPSR_PROTOCOL_VERSION};

_Static_assert(sizeof(struct heading) + sizeof(struct bpsr_invitation) - BPSR_FAULT_BYTES <=
                   BPSR_RENDEZVOUS_BYTES,
               "an invitation fits");

static void code_introduction(struct bpsr_codec *codec, struct bpsr_introduction *introduction) {
    BPSR_CODE(codec, introduction->rank);
    BPSR_CODE(codec, introduction->size);
    BPSR_CODE(codec, introduction->host);
    BPSR_CODE(codec, introduction->counts_other_machines);
    BPSR_CODE(codec, introduction->names_scheduler);
    BPSR_CODE(codec, introduction->has_secret);
    BPSR_CODE(codec, introduction->is_open);
    BPSR_CODE(codec, introduction->encrypts);
    BPSR_CODE(codec, introduction->public_key);
    bpsr_code_addresses(codec, &introduction->store);
}

static void code_invitation(struct bpsr_codec *codec, struct bpsr_invitation *invitation) {
    BPSR_CODE(codec, invitation->refusal.status);
    if (invitation->refusal.status != 0) {
        BPSR_CODE_TEXT(codec, invitation->refusal.text);
        codec->bad |= invitation->refusal.status > BPSR_ERR_ARGUMENT ||
                      bpsr_status_name(invitation->refusal.status) == NULL;
        return;
    }
    BPSR_CODE(codec, invitation->guest_key);
    BPSR_CODE(codec, invitation->host_key);
    BPSR_CODE_TEXT(codec, invitation->nonce);
    BPSR_CODE(codec, invitation->uses_daemons);
    if (invitation->uses_daemons)
        return;
    BPSR_CODE_TEXT(codec, invitation->scheduler.host);
    BPSR_CODE(codec, invitation->scheduler.port);
    bpsr_code_addresses(codec, &invitation->candidates);
    BPSR_CODE(codec, invitation->has_secret);
    BPSR_CODE(codec, invitation->sealed_secret);
}

static struct bpsr_codec start_writing(void *message, struct heading heading) {
    struct bpsr_codec codec =
        bpsr_writer(memset(message, 0, BPSR_RENDEZVOUS_BYTES), BPSR_RENDEZVOUS_BYTES);
    BPSR_CODE(&codec, heading);
    return codec;
}

void bpsr_introduction_write(void *message, struct bpsr_introduction *introduction) {
    struct bpsr_codec codec = start_writing(message, introduction_heading);
    code_introduction(&codec, introduction);
}

void bpsr_invitation_write(void *message, struct bpsr_invitation *invitation) {
    struct bpsr_codec codec = start_writing(message, invitation_heading);
    code_invitation(&codec, invitation);
}

static int check_heading(struct bpsr_codec *codec, const struct heading *expected, uint32_t writer,
                         struct bpsr_fault *fault) {
    struct heading heading;
    BPSR_CODE(codec, heading);
    codec->bad |= memcmp(heading.kind, expected->kind, sizeof heading.kind) != 0;
    if (codec->bad || heading.version == expected->version)
        return 0;
    return bpsr_fail(fault, BPSR_ERR_CONFIG,
                     "rank %u speaks version %u of the protocol, and this rank version %u; install "
                     "one release of bpsr everywhere",
                     writer, heading.version, expected->version);
}

int bpsr_introduction_read(struct bpsr_introduction *introduction, const void *message,
                           uint32_t rank, struct bpsr_fault *fault) {
    struct bpsr_codec codec = bpsr_reader(message, BPSR_RENDEZVOUS_BYTES);
    if (check_heading(&codec, &introduction_heading, rank, fault) != 0)
        return fault->status;
    code_introduction(&codec, introduction);
    if (codec.bad || introduction->rank != rank)
        return bpsr_fail(fault, BPSR_ERR_PROTOCOL,
                         "what rank 0 was given as the introduction of rank %u is something else; "
                         "pass each on whole, in the order of ranks",
                         rank);
    return 0;
}

int bpsr_invitation_read(struct bpsr_invitation *invitation, const void *message,
                         struct bpsr_fault *fault) {
    struct bpsr_codec codec = bpsr_reader(message, BPSR_RENDEZVOUS_BYTES);
    *invitation = (struct bpsr_invitation){0};
    if (check_heading(&codec, &invitation_heading, 0, fault) != 0)
        return fault->status;
    code_invitation(&codec, invitation);
    if (codec.bad)
        return bpsr_fail(fault, BPSR_ERR_PROTOCOL,
                         "what this rank was given as its invitation is something else; pass on "
                         "whole what rank 0 made for it");
    if (invitation->refusal.status != 0)
        return bpsr_fail(fault, invitation->refusal.status, "rank 0 can't start the job: %s",
                         invitation->refusal.text);
    return 0;
}
