#include "base/host.h"

#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "base/parse.h"
#include "base/text.h"
#include "base/util.h"

enum {
    LINE_BYTES = 512,
    CPUS_PER_WORKER_REACTOR = 8, /* The rest are the trainer's. */
    USUAL_WORKER_REACTORS = 4,
    USUAL_SERVER_REACTORS = 8, /* Each costs every worker a connection. */
    MOST_CIPHER_REACTORS = 32,
    MEGABITS_PER_CIPHER_REACTOR = 8000, /* Each way at once; see docs/performance.md. */
    /* Clouds' interfaces tell no speed, but their machines are sold with about so much. */
    MEGABITS_PER_CLOUD_CPU = 1000,
    MOST_CLOUD_MEGABITS = 100000,
};

/* One cpu_set_t is too small for the largest machines. */
typedef cpu_set_t cpu_mask[BPSR_MAX_CPUS / CPU_SETSIZE];

/* The rest of the first line of path that begins with prefix; empty if there is none. */
static const char *read_line(const char *path, const char *prefix, char line[LINE_BYTES]) {
    FILE *file = fopen(path, "re");
    bool found = false;
    while (file != NULL && !found && fgets(line, LINE_BYTES, file) != NULL)
        found = strncmp(line, prefix, strlen(prefix)) == 0;
    if (file != NULL)
        fclose(file);
    if (!found)
        return "";
    line[strcspn(line, "\n")] = '\0';
    return line + strlen(prefix);
}

static int64_t within_quota(int64_t cpus, int64_t quota, int64_t period) {
    return quota > 0 && period > 0 ? bpsr_min(cpus, (quota + period - 1) / period) : cpus;
}

static int64_t within_cpuset(int64_t cpus, const char *path) {
    char line[LINE_BYTES];
    struct bpsr_cpu_list list;
    return bpsr_parse_cpus(read_line(path, "", line), &list) ? bpsr_min(cpus, list.count) : cpus;
}

static int64_t within_cpu_max(int64_t cpus, const char *path) {
    char line[LINE_BYTES], *rest;
    int64_t quota = strtoll(read_line(path, "", line), &rest, 10);
    return within_quota(cpus, quota, strtoll(rest, NULL, 10));
}

/* Any ancestor of our cgroup may hold the limit. */
static int64_t within_cgroup2(int64_t cpus, const char *file,
                              int64_t (*within)(int64_t cpus, const char *path)) {
    char group[LINE_BYTES], line[LINE_BYTES], path[2 * LINE_BYTES];
    snprintf(group, sizeof group, "%s", read_line("/proc/self/cgroup", "0::", line));
    for (;;) {
        snprintf(path, sizeof path, "/sys/fs/cgroup%s/%s", group, file);
        cpus = within(cpus, path);
        char *slash = strrchr(group, '/');
        if (slash == NULL)
            return cpus;
        *slash = '\0';
    }
}

static int64_t read_number(const char *path) {
    char line[LINE_BYTES];
    return strtoll(read_line(path, "", line), NULL, 10);
}

static int64_t quota_cpus(void) {
    return within_quota(within_cgroup2(INT64_MAX, "cpu.max", within_cpu_max),
                        read_number("/sys/fs/cgroup/cpu/cpu.cfs_quota_us"),
                        read_number("/sys/fs/cgroup/cpu/cpu.cfs_period_us"));
}

void bpsr_host_allowance(struct bpsr_allowance *allowance) {
    *allowance = (struct bpsr_allowance){.quota = quota_cpus()};
    sched_getaffinity(0, sizeof allowance->cpus, (cpu_set_t *)allowance->cpus);
}

int bpsr_host_cpus(int64_t sharers) {
    int64_t cpus = bpsr_min(sysconf(_SC_NPROCESSORS_ONLN), quota_cpus());
    cpus = within_cgroup2(cpus, "cpuset.cpus.effective", within_cpuset);
    cpus = within_cpuset(cpus, "/sys/fs/cgroup/cpuset/cpuset.effective_cpus");
    cpus /= bpsr_max(sharers, 1);
    /* The mask isn't divided, since a launcher may have given each process its own. */
    cpu_mask mask;
    if (sched_getaffinity(0, sizeof mask, mask) == 0)
        cpus = bpsr_min(cpus, CPU_COUNT_S(sizeof mask, mask));
    return (int)bpsr_max(cpus, 1);
}

bool bpsr_host_has_time_for(int64_t threads) {
    struct bpsr_allowance allowance;
    bpsr_host_allowance(&allowance);
    return allowance.quota >= threads;
}

bool bpsr_host_allows_cpu(int cpu) {
    cpu_mask mask;
    return sched_getaffinity(0, sizeof mask, mask) == 0 && CPU_ISSET_S(cpu, sizeof mask, mask);
}

bool bpsr_host_allows_any_cpu_in(const char *path) {
    char line[LINE_BYTES];
    struct bpsr_cpu_list list;
    bpsr_parse_cpus(read_line(path, "", line), &list);
    for (int i = 0; i < list.count; i++) {
        if (bpsr_host_allows_cpu(list.cpus[i]))
            return true;
    }
    return false;
}

int bpsr_host_pin_thread(int cpu) {
    cpu_mask mask;
    CPU_ZERO_S(sizeof mask, mask);
    CPU_SET_S(cpu, sizeof mask, mask);
    return sched_setaffinity(0, sizeof mask, mask) == 0 ? 0 : errno;
}

static int64_t card_megabits(const char *name, int64_t guess) {
    char path[LINE_BYTES];
    snprintf(path, sizeof path, "/sys/class/net/%s/speed", name);
    int64_t megabits = read_number(path);
    /* A container's virtual interface has no device, and claims 10 Gbit/s whatever it is on. */
    snprintf(path, sizeof path, "/sys/class/net/%s/device", name);
    return megabits > 0 && access(path, F_OK) == 0 ? megabits : bpsr_max(megabits, guess);
}

static int64_t link_megabits(const char *names) {
    int64_t guess =
        bpsr_min(sysconf(_SC_NPROCESSORS_ONLN) * MEGABITS_PER_CLOUD_CPU, MOST_CLOUD_MEGABITS);
    int64_t megabits = 0;
    for (char name[IFNAMSIZ]; bpsr_parse_next_name(&names, name, sizeof name);)
        megabits += card_megabits(name, guess);
    if (megabits > 0)
        return megabits;
    struct ifaddrs *interfaces;
    if (getifaddrs(&interfaces) != 0)
        return guess;
    for (const struct ifaddrs *each = interfaces; each != NULL; each = each->ifa_next) {
        if (each->ifa_addr != NULL && each->ifa_addr->sa_family != AF_PACKET &&
            (each->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) == IFF_RUNNING)
            megabits = bpsr_max(megabits, card_megabits(each->ifa_name, guess));
    }
    freeifaddrs(interfaces);
    return megabits;
}

int64_t bpsr_host_cipher_reactors(const char *interface, int64_t sharers) {
    int64_t each = MEGABITS_PER_CIPHER_REACTOR * bpsr_max(sharers, 1);
    return bpsr_min((link_megabits(interface) + each - 1) / each, MOST_CIPHER_REACTORS);
}

int64_t bpsr_worker_reactors_for(int64_t cpus, int64_t for_cipher) {
    return bpsr_max(bpsr_clamp(cpus / CPUS_PER_WORKER_REACTOR, 1, USUAL_WORKER_REACTORS),
                    bpsr_min(for_cipher, cpus / 2));
}

int64_t bpsr_server_reactors_for(int64_t cpus, int64_t for_cipher) {
    return bpsr_min(cpus, bpsr_max(for_cipher, USUAL_SERVER_REACTORS));
}

struct bpsr_id bpsr_host_id(void) {
    char line[LINE_BYTES];
    struct bpsr_id id = bpsr_id_of_text(read_line("/proc/sys/kernel/random/boot_id", "", line));
    struct stat network;
    if (stat("/proc/self/ns/net", &network) == 0)
        id = bpsr_id_with_number(id, network.st_ino);
    /* Machines restored from one snapshot share a boot id. */
    bpsr_host_name(line, sizeof line);
    return bpsr_id_with_text(id, line);
}

void bpsr_host_name(char *out, size_t capacity) {
    struct utsname names;
    bpsr_text_copy(out, capacity, uname(&names) == 0 ? names.nodename : "unknown");
}

uint32_t bpsr_host_addresses(struct bpsr_ip *addresses, uint32_t capacity) {
    static const int families[] = {AF_INET, AF_INET6};
    struct ifaddrs *interfaces;
    uint32_t count = 0;
    if (getifaddrs(&interfaces) != 0)
        return 0;
    for (size_t i = 0; i < BPSR_COUNT(families); i++) {
        for (const struct ifaddrs *each = interfaces; each != NULL; each = each->ifa_next) {
            if (each->ifa_addr == NULL || each->ifa_addr->sa_family != families[i])
                continue;
            struct bpsr_ip ip = bpsr_ip_of(each->ifa_addr);
            if (count < capacity && !bpsr_ip_is_local(&ip) && !IN6_IS_ADDR_LINKLOCAL(&ip.bits))
                addresses[count++] = ip;
        }
    }
    freeifaddrs(interfaces);
    return count;
}
