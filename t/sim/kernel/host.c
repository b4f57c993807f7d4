/* What a process would learn from its machine: the time, its identity and random bytes. */
#include "internal.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <sys/resource.h>
#include <time.h>

#include "base/ancestry.h"
#include "base/host.h"
#include "reactor/owner.h"
#include "worker/session/process.h"

LIBC(int, clock_gettime, (clockid_t clock, struct timespec *now)) {
    (void)clock;
    *now = (struct timespec){world.now_ns / BPSR_SECOND, world.now_ns % BPSR_SECOND};
    return 0;
}

LIBC(int, getentropy, (void *bytes, size_t length)) {
    for (size_t i = 0; i < length; i++)
        ((uint8_t *)bytes)[i] = (uint8_t)dice_roll(&world.dice);
    return 0;
}

LIBC(pid_t, getpid, (void)) {
    return sim_current_process()->pid;
}

LIBC(uid_t, geteuid, (void)) {
    return 0;
}

/* Every process is that user's. */
int bpsr_socket_is_ours(int fd) {
    (void)fd;
    return 1;
}

LIBC(int, getrlimit, (int resource, struct rlimit *limit)) {
    (void)resource;
    *limit = (struct rlimit){RLIM_INFINITY, RLIM_INFINITY};
    return 0;
}

struct bpsr_id bpsr_host_id(void) {
    return bpsr_id_with_number(bpsr_id_of_text("host"), sim_current_process()->host);
}

void bpsr_host_name(char *out, size_t capacity) {
    snprintf(out, capacity, "host%d", sim_current_process()->host);
}

uint32_t bpsr_host_addresses(struct bpsr_ip *addresses, uint32_t capacity) {
    (void)capacity;
    struct sockaddr_in own = {.sin_family = AF_INET};
    inet_pton(AF_INET, sim_host_address(sim_current_process()->host).text, &own.sin_addr);
    *addresses = bpsr_ip_of((struct sockaddr *)&own);
    return 1;
}

int64_t bpsr_host_cipher_reactors(const char *interface, int64_t sharers) {
    (void)interface;
    (void)sharers;
    return 1;
}

/* Each way of waiting gets its turn. */
void bpsr_host_allowance(struct bpsr_allowance *allowance) {
    *allowance = (struct bpsr_allowance){{7}, dice_one_in(&world.dice, 3) ? 1 : INT64_MAX};
}

bool bpsr_host_has_time_for(int64_t threads) {
    (void)threads;
    return dice_one_in(&world.dice, 4);
}

int bpsr_ancestor_who_set(const char *name) {
    (void)name;
    return BPSR_UNKNOWN_ANCESTOR;
}

int bpsr_ancestor_behind(int fd) {
    (void)fd;
    return 0;
}

/* The exit hook and its list belong to the real process. */
struct bpsr_enrolment *bpsr_process_enrol(bpsr_job *job) {
    (void)job;
    return NULL;
}
