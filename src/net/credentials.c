#include "net/credentials.h"

#include <string.h>

#include "base/host.h"
#include "base/text.h"
#include "base/token.h"
#include "net/handshake.h"
#include "net/team.h"
#include "reactor/owner.h"
#include "reactor/socket.h"

/* Wipes token. */
static int adopt(struct bpsr_credentials *credentials, char token[BPSR_TOKEN_BYTES],
                 struct bpsr_fault *fault) {
    bpsr_token_clean(token, strlen(token));
    credentials->has_token = token[0] != '\0';
    credentials->team = bpsr_team_of_token(token);
    int status = bpsr_handshake_derive_key(credentials->key, token, fault);
    explicit_bzero(token, BPSR_TOKEN_BYTES);
    return status;
}

static int load(struct bpsr_credentials *credentials, bool may_make, const char *other_remedy,
                const struct bpsr_log *log, struct bpsr_fault *fault) {
    char token[BPSR_TOKEN_BYTES];
    if (bpsr_token_read_default(token, credentials->token_file, may_make, log, fault) == 0)
        return adopt(credentials, token, fault);
    bpsr_text_append(fault->text, sizeof fault->text,
                     "; the job needs a secret, so give every node the same BPSR_TOKEN_FILE or "
                     "BPSR_TOKEN, or %s",
                     other_remedy);
    return fault->status;
}

int bpsr_credentials_load(struct bpsr_credentials *credentials, bool may_make,
                          const struct bpsr_log *log, struct bpsr_fault *fault) {
    return load(credentials, may_make, "put a copy of the scheduler's token file there", log,
                fault);
}

int bpsr_credentials_init(struct bpsr_credentials *credentials,
                          const struct bpsr_settings *settings, struct bpsr_fault *fault) {
    char token[BPSR_TOKEN_BYTES];
    bool takes_launchers = settings->token[0] == '\0' && !settings->open;
    bpsr_text_copy(token, sizeof token, takes_launchers ? settings->launch_token : settings->token);
    *credentials = (struct bpsr_credentials){.host = bpsr_host_id(),
                                             .is_open = settings->open,
                                             .encrypt = settings->encrypt,
                                             .timeout_ns = settings->peer_timeout_ns};
    if (adopt(credentials, token, fault) != 0)
        return fault->status;
    credentials->is_given = credentials->has_token;
    credentials->hides_file =
        settings->token_file[0] != '\0' && bpsr_settings_source(settings, "BPSR_TOKEN") >=
                                               bpsr_settings_source(settings, "BPSR_TOKEN_FILE");
    if (!bpsr_credentials_may_load(credentials))
        return 0;
    bpsr_token_default_path(credentials->token_file, settings);
    struct bpsr_log log = bpsr_log_for(settings, "bpsr");
    return bpsr_users_look_alike() ? bpsr_credentials_load(credentials, true, &log, fault) : 0;
}

int bpsr_credentials_guard(struct bpsr_credentials *credentials, const struct bpsr_endpoint *port,
                           const struct bpsr_log *log, struct bpsr_fault *fault) {
    if (!bpsr_credentials_may_load(credentials) || bpsr_endpoint_is_loopback(port) ||
        bpsr_endpoint_is_abstract(port))
        return 0;
    return load(credentials, true, "have a job of one machine meet at 127.0.0.1", log, fault);
}

enum bpsr_refusal bpsr_credentials_check_peer(const struct bpsr_credentials *credentials, int fd) {
    /* An abstract socket gives access to memory, which a token doesn't earn. */
    if (!bpsr_credentials_may_load(credentials) && !bpsr_socket_is_abstract(fd))
        return BPSR_REFUSAL_NONE;
    int is_ours = bpsr_socket_is_ours(fd);
    if (is_ours < 0)
        return BPSR_REFUSAL_UNKNOWN_USER;
    return is_ours ? BPSR_REFUSAL_NONE : BPSR_REFUSAL_OTHER_USER;
}

/* ---- Wording ---- */

const char *bpsr_refusal_text(enum bpsr_refusal refusal) {
    static const char *const texts[] = {
        [BPSR_REFUSAL_NONE] = "",
        [BPSR_REFUSAL_WE_LACK_TOKEN] = "it has a token but this node hasn't",
        [BPSR_REFUSAL_THEY_LACK_TOKEN] = "it has no token but this node has",
        [BPSR_REFUSAL_TOKEN_DIFFERS] = "its token differs",
        [BPSR_REFUSAL_OTHER_USER] = "it belongs to another user",
        [BPSR_REFUSAL_UNKNOWN_USER] =
            ("its user can't be checked: it hung up, an end is out of descriptors, or a sandbox "
             "hides sock_diag and /proc/net; with the same BPSR_TOKEN on every node, none is "
             "asked"),
    };
    return texts[refusal];
}

static void advise_on_token(const struct bpsr_credentials *credentials, bool dialing, char *out,
                            size_t capacity) {
    if (credentials->hides_file)
        bpsr_text_append(out, capacity,
                         "; BPSR_TOKEN is set here, so BPSR_TOKEN_FILE is not read; unset one");
    else if (dialing && !bpsr_team_is_none(credentials->team))
        bpsr_text_append(out, capacity,
                         "; this team's token is damaged or another pool's, so ask for it again "
                         "(bpsr-sched --team-token)");
    else if (credentials->is_given)
        bpsr_text_append(out, capacity,
                         "; give every node the same BPSR_TOKEN or, where that is unset, the same "
                         "token file");
    else if (dialing)
        bpsr_text_append(out, capacity,
                         "; copy the scheduler's token file (its log names it; usually "
                         "~/.config/bpsr/token) to %.300s here; if that is the same file, the "
                         "scheduler was given another token, or started before the file changed",
                         credentials->token_file);
    else
        bpsr_text_append(out, capacity,
                         "; if it is of this job, copy %.300s from here to ~/.config/bpsr/token "
                         "there",
                         credentials->token_file);
}

void bpsr_credentials_advise(const struct bpsr_credentials *credentials, enum bpsr_refusal refusal,
                             bool dialing, char *out, size_t capacity) {
    if (refusal == BPSR_REFUSAL_TOKEN_DIFFERS)
        advise_on_token(credentials, dialing, out, capacity);
    else if (refusal == BPSR_REFUSAL_WE_LACK_TOKEN || refusal == BPSR_REFUSAL_THEY_LACK_TOKEN)
        bpsr_text_append(out, capacity,
                         "; give every node the same BPSR_TOKEN or token file, or none, and set "
                         "BPSR_OPEN on all or none");
    else if (refusal == BPSR_REFUSAL_OTHER_USER)
        bpsr_text_append(out, capacity,
                         "; run all nodes as one user, or give all the same BPSR_TOKEN%s",
                         credentials->has_token ? " and a scheduler's address" : "");
    bpsr_text_tame(out);
}
