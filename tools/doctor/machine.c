#include "machine.h"

#include <errno.h>
#include <ifaddrs.h>
#include <inttypes.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/host.h"
#include "base/shape.h"
#include "base/text.h"
#include "base/util.h"
#include "ops/reduce.h"
#include "reactor/reactor.h"
#include "reactor/socket.h"

enum {
    FEWEST_LOCKED_BYTES = 1 << 20,
    SPARE_DESCRIPTORS = 128, /* For the trainer, rings, listeners and local lanes. */
};

static void check_processors(struct findings *findings, const struct bpsr_settings *settings) {
    const struct bpsr_kernels *kernels = bpsr_kernels_find(settings->kernels);
    int cpus = bpsr_host_cpus(1);
    findings_add(findings, LEVEL_OK, "processors", "%d to use, with %s sums", cpus,
                 bpsr_kernels_name(kernels != NULL ? kernels : bpsr_kernels_find("auto")));
    if (settings->cores > cpus)
        finding_remedy(findings_add(findings, LEVEL_WARNING, "processors",
                                    "BPSR_CORES is %" PRId64 ", so reactors must share them",
                                    settings->cores),
                       "unset it, or lower it to %d", cpus);
}

static const char *uring_remedy(int error) {
    if (error == EPERM || error == EACCES)
        return "allow it in the container's seccomp profile, and set the sysctl "
               "kernel.io_uring_disabled to 0";
    if (error == ENOMEM)
        return "raise ulimit -l";
    if (error == EMFILE)
        return "raise ulimit -n";
    return "it needs Linux 6.1, and a container that allows it";
}

static void check_uring(struct findings *findings, const struct bpsr_settings *settings) {
    static const char check[] = "io_uring";
    struct bpsr_log log = {"bpsr-doctor", BPSR_LOG_ERROR, false};
    struct bpsr_reactor reactor;
    struct bpsr_fault fault;
    if (bpsr_reactor_start(&reactor, 1, settings->reactor_cpus, BPSR_IO_AUTO, &log, &fault) != 0) {
        findings_add(findings, LEVEL_PROBLEM, "reactors", "%s", fault.text);
        return;
    }
    int error = reactor.uring_error;
    bpsr_reactor_stop(&reactor);
    bpsr_reactor_destroy(&reactor);
    if (error == 0)
        findings_add(findings, LEVEL_OK, check, "available%s",
                     settings->io == BPSR_IO_LIBEVENT ? ", but BPSR_IO chooses libevent" : "");
    else if (settings->io == BPSR_IO_URING)
        finding_remedy(findings_add(findings, LEVEL_PROBLEM, check,
                                    "unavailable (%s), but BPSR_IO demands it",
                                    bpsr_errno_text(error)),
                       "unset BPSR_IO; otherwise %s", uring_remedy(error));
    else
        finding_remedy(findings_add(findings, LEVEL_NOTE, check,
                                    "unavailable (%s), so libevent serves", bpsr_errno_text(error)),
                       "%s", uring_remedy(error));
}

static void check_memlock(struct findings *findings) {
    static const char check[] = "memlock";
    struct rlimit limit = {0};
    getrlimit(RLIMIT_MEMLOCK, &limit);
    uintmax_t kibibytes = limit.rlim_cur >> 10;
    if (limit.rlim_cur == RLIM_INFINITY)
        findings_add(findings, LEVEL_OK, check, "unlimited");
    else if (limit.rlim_cur >= FEWEST_LOCKED_BYTES)
        findings_add(findings, LEVEL_OK, check, "%ju KiB", kibibytes);
    else
        finding_remedy(findings_add(findings, LEVEL_WARNING, check,
                                    "%ju KiB, and some kernels count io_uring's rings against it",
                                    kibibytes),
                       "raise ulimit -l, or a container's --ulimit memlock, to 8 MiB or more");
}

static void check_descriptors(struct findings *findings, const struct bpsr_settings *settings) {
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    struct bpsr_shape shape = bpsr_shape_guess(settings);
    uintmax_t needed = (uintmax_t)(SPARE_DESCRIPTORS + 2 * shape.local_size + shape.lanes);
    struct finding *finding = findings_add(
        findings, limit.rlim_cur >= needed ? LEVEL_OK : LEVEL_WARNING, "descriptors",
        "%ju allowed, and a rank of this job may need %ju", (uintmax_t)limit.rlim_cur, needed);
    if (limit.rlim_cur < needed)
        finding_remedy(finding, "%s %ju",
                       limit.rlim_max >= needed
                           ? "run ulimit -n"
                           : "raise nofile, in limits.conf or a container's --ulimit, to",
                       needed);
}

static void check_shared_memory(struct findings *findings, const struct bpsr_settings *settings) {
    static const char check[] = "shared-memory";
    struct bpsr_arena arena = {0};
    const uint8_t *view = NULL;
    int error = bpsr_arena_open(&arena);
    if (error == 0) {
        int copy = dup(arena.fd);
        error = copy >= 0 ? bpsr_arena_map(copy, &view) : errno;
    }
    if (view != NULL)
        bpsr_arena_unmap(view);
    bpsr_arena_close(&arena);
    if (!settings->shared_memory)
        finding_remedy(findings_add(findings, LEVEL_NOTE, check,
                                    "BPSR_SHM is 0, so this machine's ranks use sockets"),
                       "unset it for speed");
    else if (error != 0)
        finding_remedy(findings_add(findings, LEVEL_WARNING, check,
                                    "unavailable (%s), so this machine's ranks use sockets",
                                    bpsr_errno_text(error)),
                       "allow memfd_create in the container, and raise ulimit -v and ulimit -f");
    else
        findings_add(findings, LEVEL_OK, check, "available, whatever the size of /dev/shm");
}

/* 0 or less if the kernel doesn't say. */
static long read_interface_number(const char *interface, const char *name) {
    char path[128], text[32] = "";
    snprintf(path, sizeof path, "/sys/class/net/%s/%s", interface, name);
    FILE *file = fopen(path, "re");
    if (file == NULL)
        return 0;
    bool readable = fgets(text, sizeof text, file) != NULL;
    fclose(file);
    return readable ? strtol(text, NULL, 10) : 0;
}

/* False for an address that other machines couldn't dial. */
static bool describe_interface(struct findings *findings, const struct ifaddrs *entry) {
    const struct sockaddr *address = entry->ifa_addr;
    char host[NI_MAXHOST];
    if (address == NULL || (address->sa_family != AF_INET && address->sa_family != AF_INET6) ||
        (entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP ||
        getnameinfo(address,
                    address->sa_family == AF_INET ? sizeof(struct sockaddr_in)
                                                  : sizeof(struct sockaddr_in6),
                    host, sizeof host, NULL, 0, NI_NUMERICHOST) != 0 ||
        strchr(host, '%') != NULL)
        return false;
    long speed = read_interface_number(entry->ifa_name, "speed");
    long mtu = read_interface_number(entry->ifa_name, "mtu");
    struct finding *finding =
        findings_add(findings, LEVEL_OK, "interfaces", "%s has %s", entry->ifa_name, host);
    if (speed > 0)
        bpsr_text_append(finding->text, sizeof finding->text, ", %ld Mbit/s", speed);
    if (mtu > 0)
        bpsr_text_append(finding->text, sizeof finding->text, ", MTU %ld", mtu);
    return true;
}

static void check_interfaces(struct findings *findings, const struct bpsr_settings *settings) {
    static const char check[] = "interfaces";
    struct ifaddrs *entries;
    if (getifaddrs(&entries) != 0) {
        finding_remedy(findings_add(findings, LEVEL_WARNING, check, "they can't be listed: %s",
                                    bpsr_errno_text(errno)),
                       "allow netlink sockets, or use DMLC_NODE_HOST and not DMLC_INTERFACE");
        return;
    }
    bool any = false;
    for (const struct ifaddrs *entry = entries; entry != NULL; entry = entry->ifa_next)
        any |= describe_interface(findings, entry);
    freeifaddrs(entries);
    if (!any)
        finding_remedy(findings_add(findings, LEVEL_NOTE, check, "only loopback has an address"),
                       "a job of several machines needs another");
    struct bpsr_address address, like = {0};
    char others[384];
    if (settings->interface[0] != '\0' && settings->node_host[0] == '\0' &&
        !bpsr_address_of_interface(&address, settings->interface, &like, others, sizeof others))
        finding_remedy(
            findings_add(
                findings, LEVEL_PROBLEM, check,
                "DMLC_INTERFACE is \"%s\", which names an interface that has no address here",
                settings->interface),
            "unset it, or choose one of: %s", others);
}

void machine_check(struct findings *findings, const struct bpsr_settings *settings) {
    check_processors(findings, settings);
    check_uring(findings, settings);
    check_memlock(findings);
    check_descriptors(findings, settings);
    check_shared_memory(findings, settings);
    check_interfaces(findings, settings);
}
