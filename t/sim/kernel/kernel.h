/* A simulated kernel: processes, threads, sockets and time, all on one real thread and all decided
 * by one seed. The engine runs on it unchanged. When it is linked, a function named libc_X in this
 * folder takes the place of the C library's X, and one named bpsr_X that of the engine's own. */
#ifndef BPSR_T_SIM_KERNEL_KERNEL_H
#define BPSR_T_SIM_KERNEL_KERNEL_H

#include <sys/socket.h>

#include "base/error.h"
#include "base/heap.h"
#include "base/list.h"
#include "random.h"
#include "reactor/wait.h"

/* How unkind a healthy system is. Odds are one in so many, and 0 is never. */
struct sim_weather {
    int64_t scheduling_ns; /* The longest that a thread usually waits for a processor. */
    int64_t latency_ns;    /* The same for a packet. */
    int64_t hiccup_ns;     /* The longest that either waits now and then. */
    int64_t bytes_per_microsecond;
    int64_t buffer_bytes; /* That a connection holds in each direction. */
    int further_cards;    /* In each host. */
    int hiccup_odds;
    int split_odds;   /* That a read or a write moves less than it could. */
    int preempt_odds; /* That a thread loses its processor in the middle of a turn. */
};

/* Zeroed, it is not scheduled. */
struct sim_event {
    struct bpsr_heap_node node;
    void (*fire)(struct sim_event *event);
};

/* After so many more requests have been granted, so many are refused. */
struct sim_shortage {
    int64_t granted, refused;
};

struct sim_process {
    char name[24];
    int pid, host;
    bool ended;
    int64_t stopped_until_ns;
    struct sim_shortage memory_shortage, descriptor_shortage;
    int64_t accepted, received_bytes, held_bytes, most_held_bytes; /* The last two on the heap. */

    /* The kernel's. */
    struct bpsr_list in_world, threads;
    void (*main)(void *argument);
    void *argument;
    struct sim_file **files;
    int file_capacity, first_free_file;
    int64_t blocks, mappings;
    void (*handler)(void *argument); /* Of the signal that is pending. */
    void *handler_argument;
};

/* ---- A run. There is one at a time. ---- */

/* With verbose, the engine's log and every frame go to standard output. */
void sim_begin(uint64_t seed, const struct sim_weather *weather, bool verbose);

/* Hosts count from 0. A process whose main returns must have given back all that it took. */
struct sim_process *sim_spawn(const char *name, int host, int64_t delay_ns,
                              void (*main)(void *argument), void *argument);

/* Until every process has ended, which gives true, or until deadline_ns. */
bool sim_run(int64_t deadline_ns);

/* Frees everything, and returns a hash of all that happened. */
uint64_t sim_end(void);

/* Reports a broken promise, and aborts. */
_Noreturn void sim_fail(const char *format, ...) BPSR_PRINTF(1, 2);

/* Adds a fact to the hash. */
void sim_record(uint64_t fact);

/* Prints a line, if the run is verbose. */
void sim_say(const char *format, ...) BPSR_PRINTF(1, 2);

int64_t sim_now_ns(void);
void sim_schedule(struct sim_event *event, int64_t at_ns, void (*fire)(struct sim_event *event));

/* Zeroed memory that lasts until sim_free or the end of the run. */
void *sim_allocate(size_t bytes);
void sim_free(void *memory);

/* What every file that is read holds from now on. Until then, none exists. */
void sim_provide_file(const void *bytes, size_t length);

/* ---- On a simulated thread ---- */

struct sim_process *sim_current_process(void);
void sim_sleep(int64_t duration_ns);

/* Another of the current process. It must end before the main one. */
void sim_start_thread(void *(*run)(void *argument), void *argument);

/* As sendmsg and recvmsg, but failures are -errno. */
int sim_send(int fd, const struct msghdr *message);
int sim_receive(int fd, struct msghdr *message);

/* ---- Faults, from an event ---- */

void sim_kill(struct sim_process *process);

/* The handler runs on the main thread, when that next waits on a futex. */
void sim_signal(struct sim_process *process, void (*handler)(void *argument), void *argument);

/* Each picks one of the connections between two hosts. False if there is none. */
bool sim_reset_connection(void);
bool sim_damage_connection(void); /* Its next packet has bytes flipped, dropped or repeated. */
bool sim_cut_connection(int64_t until_ns);

void sim_cut_host(int host, int64_t until_ns);

/* From now on, other hosts' dials to this one's ephemeral ports are refused. */
void sim_raise_firewall(int host);

/* Such as "10.0.0.1". */
struct sim_host_address {
    char text[16];
};

struct sim_host_address sim_host_address(int host);

#endif
