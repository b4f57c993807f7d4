#include "reactor/cards.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <linux/ethtool.h>
#include <linux/sockios.h>

#include "base/parse.h"
#include "base/text.h"
#include "base/util.h"

struct model {
    char driver[sizeof((struct ethtool_drvinfo){0}).driver];
    uint32_t speed;
};

/* From the kernel and not from /sys, which may show another namespace's cards. */
static struct model model_of(int fd, const char *name) {
    struct ethtool_drvinfo driver = {.cmd = ETHTOOL_GDRVINFO};
    struct ethtool_cmd link = {.cmd = ETHTOOL_GSET};
    struct ifreq request = {.ifr_data = (void *)&driver};
    bpsr_text_copy(request.ifr_name, sizeof request.ifr_name, name);
    ioctl(fd, SIOCETHTOOL, &request);
    request.ifr_data = (void *)&link;
    ioctl(fd, SIOCETHTOOL, &request);
    struct model model = {.speed = (uint32_t)link.speed_hi << 16 | link.speed};
    memcpy(model.driver, driver.driver, sizeof model.driver);
    return model;
}

/* These lie on other cards, or on none. */
static bool is_stacked(const struct model *model) {
    static const char *const drivers[] = {"",        "802.1Q VLAN Support", "bridge", "ipvlan",
                                          "macvlan", "openvswitch",         "tun",    "vxlan"};
    for (size_t i = 0; i < BPSR_COUNT(drivers); i++) {
        if (strcmp(model->driver, drivers[i]) == 0)
            return true;
    }
    return false;
}

static bool is_alike(int fd, const struct ifaddrs *entry, const struct model *wanted) {
    struct bpsr_ip ip = bpsr_ip_of(entry->ifa_addr);
    if (!bpsr_ip_is_private(&ip) || !(entry->ifa_flags & IFF_BROADCAST))
        return false;
    struct model its = model_of(fd, entry->ifa_name);
    return !is_stacked(&its) && memcmp(&its, wanted, sizeof its) == 0;
}

static bool is_named(const struct ifaddrs *entry, const char *names) {
    for (char name[2 * IFNAMSIZ]; bpsr_parse_next_name(&names, name, sizeof name);) {
        if (strcmp(name, entry->ifa_name) == 0)
            return true;
    }
    return false;
}

static bool is_usable(const struct ifaddrs *entry, sa_family_t family) {
    if (entry->ifa_addr == NULL || entry->ifa_addr->sa_family != family ||
        entry->ifa_netmask == NULL ||
        (entry->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) != IFF_RUNNING)
        return false;
    struct bpsr_ip ip = bpsr_ip_of(entry->ifa_addr);
    return !IN6_IS_ADDR_LINKLOCAL(&ip.bits);
}

/* A card counts once, however many addresses and aliases it has. */
static void add(struct bpsr_cards *cards, unsigned indices[], const struct ifaddrs *entry) {
    unsigned index = if_nametoindex(entry->ifa_name);
    for (uint32_t i = 0; i < cards->count; i++) {
        if (indices[i] == index)
            return;
    }
    indices[cards->count] = index;
    cards->cards[cards->count++] =
        (struct bpsr_card){bpsr_ip_of(entry->ifa_addr), bpsr_ip_of(entry->ifa_netmask)};
}

void bpsr_cards_find(struct bpsr_cards *cards, const struct bpsr_address *address,
                     const char *names) {
    struct bpsr_ip ip = bpsr_ip_of((const struct sockaddr *)&address->storage);
    sa_family_t family = IN6_IS_ADDR_V4MAPPED(&ip.bits) ? AF_INET : AF_INET6;
    struct ifaddrs *entries;
    cards->count = 0;
    if (getifaddrs(&entries) != 0)
        return;
    const struct ifaddrs *first = entries;
    while (first != NULL &&
           !(is_usable(first, family) && bpsr_ip_equal(bpsr_ip_of(first->ifa_addr), ip)))
        first = first->ifa_next;
    int fd = first != NULL ? socket(family, SOCK_DGRAM | SOCK_CLOEXEC, 0) : -1;
    if (fd >= 0) {
        unsigned indices[BPSR_MOST_CARDS];
        struct model model = model_of(fd, first->ifa_name);
        add(cards, indices, first);
        for (const struct ifaddrs *each = entries; each != NULL && cards->count < BPSR_MOST_CARDS;
             each = each->ifa_next) {
            if (is_usable(each, family) &&
                (names[0] != '\0' ? is_named(each, names) : is_alike(fd, each, &model)))
                add(cards, indices, each);
        }
        close(fd);
    }
    freeifaddrs(entries);
}

bool bpsr_card_reaches(const struct bpsr_card *card, const struct bpsr_ip *ip) {
    uint32_t differences = 0;
    for (int i = 0; i < 4; i++)
        differences |=
            (card->ip.bits.s6_addr32[i] ^ ip->bits.s6_addr32[i]) & card->mask.bits.s6_addr32[i];
    return differences == 0;
}
