#include "cipher.h"

#include <inttypes.h>
#include <time.h>

#include "base/host.h"
#include "base/text.h"
#include "net/records.h"

enum {
    TIMED_BYTES = 128 * 1024
};

#define TIMED_NS (50 * BPSR_MILLISECOND)

/* A push-pull moves as much the other way, and the kernel takes about as long as the cipher. */
#define LIMITING_SHARE 0.25

static const char check[] = "encryption";

static int64_t thread_cpu_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * BPSR_SECOND + now.tv_nsec;
}

/* Bytes for a second of CPU time, so that a busy machine isn't taken for a slow cipher. */
static double cipher_rate(void) {
    size_t capacity = bpsr_sealed_bytes(TIMED_BYTES);
    uint8_t *memory = memset(resize(NULL, 2, capacity), 1, 2 * capacity);
    struct iovec plain = {memory, TIMED_BYTES};
    struct bpsr_cipher cipher;
    struct bpsr_sealed sealed;
    bool works = bpsr_cipher_start(&cipher, memory, true);
    int64_t start_ns = thread_cpu_ns(), spent_ns = 0, bytes = 0;
    for (; works && spent_ns < TIMED_NS; spent_ns = thread_cpu_ns() - start_ns) {
        works = bpsr_cipher_seal(&cipher, &(struct msghdr){.msg_iov = &plain, .msg_iovlen = 1},
                                 memory + capacity, capacity, &sealed);
        bytes += TIMED_BYTES;
    }
    bpsr_cipher_end(&cipher);
    free(memory);
    return works ? (double)bytes / bpsr_seconds(spent_ns) : 0;
}

void cipher_check(struct findings *findings, const struct bpsr_settings *settings) {
    int64_t reactors = bpsr_max(bpsr_host_cipher_reactors(settings->interface, 1), 1);
    if (bpsr_tls_library() == NULL)
        finding_remedy(findings_add(findings, LEVEL_PROBLEM, check, "OpenSSL failed to start"),
                       "it needs free memory, and TLS 1.3 with X25519");
    else if (!settings->encrypt)
        findings_add(findings, LEVEL_NOTE, check,
                     "BPSR_ENCRYPT is 0, so the network can read and change tensors");
    else
        findings_add(findings, LEVEL_OK, check,
                     "TLS 1.3 between machines; at its full speed this one's link may need %" PRId64
                     " reactor%s",
                     reactors, bpsr_plural(reactors));
}

void cipher_check_link(struct findings *findings, const struct link *link, uint32_t reactors) {
    double rate = cipher_rate(), share = rate > 0 ? link->rate / (rate * reactors) : 0;
    if (share < LIMITING_SHARE)
        return;
    struct finding *finding = findings_add(
        findings, LEVEL_WARNING, check,
        "the cipher limits the link to %s: sending %s took it %.0f%% of the time of %u reactor%s, "
        "and a push-pull receives as much",
        link->endpoint, rate_text((struct speed){link->rate, false}).text, 100 * share, reactors,
        bpsr_plural(reactors));
    finding->peer = link->to;
    finding_remedy(finding, "raise BPSR_CORES at both ends or, on a network that you trust, set "
                            "BPSR_ENCRYPT=0 on every node");
}
