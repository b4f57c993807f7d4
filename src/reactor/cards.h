/* The network cards over which a machine's links may spread. Any thread. */
#ifndef BPSR_REACTOR_CARDS_H
#define BPSR_REACTOR_CARDS_H

#include "base/ip.h"
#include "reactor/socket.h"

enum {
    BPSR_MOST_CARDS = 8
};

struct bpsr_card {
    struct bpsr_ip ip, mask;
};

struct bpsr_cards {
    uint32_t count;
    struct bpsr_card cards[BPSR_MOST_CARDS];
};

/* The card that has the address comes first; there are none if no card has it. The rest are those
 * that names, a value of DMLC_INTERFACE, lists. If that is empty, they are the cards with its
 * driver and speed that have a private address: no bridge, tunnel, slow port or public network. */
void bpsr_cards_find(struct bpsr_cards *cards, const struct bpsr_address *address,
                     const char *names);

/* Whether the address is in the card's subnet. */
bool bpsr_card_reaches(const struct bpsr_card *card, const struct bpsr_ip *ip);

#endif
