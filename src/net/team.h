/* Teams' tokens. Each follows from the pool's and the team's name, so a pool's daemons check one
 * without ever having been told of it, and it opens nothing of another team's. Any thread. */
#ifndef BPSR_NET_TEAM_H
#define BPSR_NET_TEAM_H

#include "net/credentials.h"

/* A team's identity is its name, padded with zeros. */
struct bpsr_team_name {
    char text[sizeof(struct bpsr_id) + 1];
};

struct bpsr_team_name bpsr_team_name(struct bpsr_id team);

/* False unless so many bytes are a team's name. */
bool bpsr_team_parse(struct bpsr_id *team, const char *name, size_t length);

/* Zero for a token that is no team's. */
struct bpsr_id bpsr_team_of_token(const char *token);

/* Each returns 0 or fills fault. pool has the pool's own token. */
int bpsr_team_token(char token[BPSR_TOKEN_BYTES], const struct bpsr_credentials *pool,
                    struct bpsr_id team, struct bpsr_fault *fault);
int bpsr_team_key(uint8_t key[BPSR_KEY_BYTES], const struct bpsr_credentials *pool,
                  struct bpsr_id team, struct bpsr_fault *fault);

static inline bool bpsr_team_is_none(struct bpsr_id team) {
    return bpsr_id_equal(team, (struct bpsr_id){0});
}

#endif
