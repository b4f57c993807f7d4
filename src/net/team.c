#include "net/team.h"

#include "net/handshake.h"

#define PREFIX "team:"
#define NAME_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-"

struct bpsr_team_name bpsr_team_name(struct bpsr_id team) {
    struct bpsr_team_name name = {""};
    memcpy(name.text, &team, sizeof team);
    name.text[strspn(name.text, NAME_LETTERS)] = '\0';
    return name;
}

bool bpsr_team_parse(struct bpsr_id *team, const char *name, size_t length) {
    *team = (struct bpsr_id){0};
    if (length == 0 || length > sizeof *team || strspn(name, NAME_LETTERS) < length)
        return false;
    memcpy(team, name, length);
    return true;
}

struct bpsr_id bpsr_team_of_token(const char *token) {
    struct bpsr_id team = {0};
    const char *name = strncmp(token, PREFIX, strlen(PREFIX)) == 0 ? token + strlen(PREFIX) : "";
    const char *end = strchr(name, ':');
    if (end != NULL && strlen(end + 1) == 2 * (size_t)BPSR_SECRET_BYTES)
        bpsr_team_parse(&team, name, (size_t)(end - name));
    return team;
}

int bpsr_team_token(char token[BPSR_TOKEN_BYTES], const struct bpsr_credentials *pool,
                    struct bpsr_id team, struct bpsr_fault *fault) {
    uint8_t secret[BPSR_SECRET_BYTES];
    bpsr_text_format(token, BPSR_TOKEN_BYTES, PREFIX "%s:", bpsr_team_name(team).text);
    /* A job's identity is signed too, and is shorter. */
    char signed_text[sizeof PREFIX + sizeof team] = PREFIX;
    memcpy(signed_text + sizeof PREFIX, &team, sizeof team);
    if (!bpsr_tls_mac(secret, pool->key, BPSR_KEY_BYTES, signed_text, sizeof signed_text))
        return (*fault = bpsr_no_memory).status;
    for (size_t i = 0; i < sizeof secret; i++)
        bpsr_text_append(token, BPSR_TOKEN_BYTES, "%02x", secret[i]);
    explicit_bzero(secret, sizeof secret);
    return 0;
}

int bpsr_team_key(uint8_t key[BPSR_KEY_BYTES], const struct bpsr_credentials *pool,
                  struct bpsr_id team, struct bpsr_fault *fault) {
    char token[BPSR_TOKEN_BYTES];
    int status = bpsr_team_token(token, pool, team, fault);
    if (status == 0)
        status = bpsr_handshake_derive_key(key, token, fault);
    explicit_bzero(token, sizeof token);
    return status;
}
