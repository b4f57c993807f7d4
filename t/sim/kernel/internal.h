/* What the files of the simulated kernel share. */
#ifndef BPSR_T_SIM_KERNEL_INTERNAL_H
#define BPSR_T_SIM_KERNEL_INTERNAL_H

#include "kernel.h"

/* Declares and begins a stand-in. Only the linker calls it, so no header names it. */
#define LIBC(type, name, parameters)                                                               \
    type libc_##name parameters;                                                                   \
    type libc_##name parameters

/* ---- world.c ---- */

struct sim_world {
    struct sim_weather weather;
    struct dice dice;
    bool verbose;
    int64_t now_ns;
    struct bpsr_heap events;
    uint64_t events_scheduled, trace;
    struct bpsr_list processes; /* Those that haven't ended. */
    int processes_spawned;
    const void *file;
    size_t file_bytes;
};

extern struct sim_world world;

/* A delay of up to usual_ns, or now and then a hiccup. */
int64_t world_delay_ns(int64_t usual_ns);
void world_unschedule(struct sim_event *event);
bool shortage_strikes(struct sim_shortage *shortage);

/* Sets errno, and returns -1. */
int refuse_with(int error);

/* ---- thread.c ---- */

struct sim_thread;

struct sim_thread *thread_start(struct sim_process *process, int64_t delay_ns,
                                void *(*run)(void *argument), void *argument);
struct sim_thread *thread_current(void);

/* Blocks until thread_wake or the deadline. */
void thread_park(int64_t deadline_ns);
void thread_wake(struct sim_thread *thread);

/* Lets others run: always, or as often as the weather says. */
void thread_yield(void);
void thread_maybe_yield(void);

/* Ends the process's threads, other than the caller, and returns how many there were. */
int threads_kill(struct sim_process *process);

/* ---- memory.c ---- */

/* The size of the largest block that the process holds, so that no address decides. */
size_t memory_example(const struct sim_process *process);
void memory_sweep(void);

/* For what a library allocates by itself. destroy runs if the process dies with it. */
bool memory_is_refused(void);
void *memory_lend_object(void *object, void (*destroy)(void *object));
bool memory_forget(const void *memory);

/* ---- openssl.c ---- */

void openssl_begin(uint64_t seed);

/* ---- file.c ---- */

struct sim_file {
    const struct sim_file_type *type;
    int references;
    struct bpsr_list watches;
};

struct sim_file_type {
    const char *name;
    bool (*is_ready)(const struct sim_file *file, bool for_writing); /* May be NULL. */
    void (*close)(struct sim_file *file);                            /* Likewise. */
};

struct sim_watch {
    struct bpsr_list in_file;
    int fd;
    void (*notify)(struct sim_watch *watch); /* The file may have become ready. */
};

/* A zeroed object that begins with a sim_file, and has one reference. */
void *file_new(const struct sim_file_type *type, size_t bytes);
void file_release(struct sim_file *file);
void file_notify(struct sim_file *file);

/* Takes over a reference. A descriptor of the current process, or -1 with errno set. */
int file_install(struct sim_file *file);

/* Fails the run unless fd is open and, if type isn't NULL, of that type. */
void *file_find(int fd, const struct sim_file_type *type);

/* Returns how many were open. */
int files_close(struct sim_process *process);

/* ---- socket.c ---- */

void network_begin(void);
void socket_share_backlog(int fd, int with);

#endif
