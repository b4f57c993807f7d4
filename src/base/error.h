/* Faults: facts for code to decide by, and a sentence for people that names the cause and the
 * remedy. Nothing reads the sentence. Any thread. */
#ifndef BPSR_BASE_ERROR_H
#define BPSR_BASE_ERROR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include "bpsr.h"

#define BPSR_PRINTF(text, first) __attribute__((format(printf, text, first)))

/* For our own invariants, in test builds only: the library never aborts its host. */
#if defined(BPSR_ASSERTIONS) || defined(__clang_analyzer__)
#include <assert.h>
#define BPSR_ASSERT(condition) assert(condition)
#else
#define BPSR_ASSERT(condition) ((void)sizeof(condition))
#endif

enum {
    BPSR_FAULT_BYTES = 768
};

/* What happened, where a status is too coarse. Each is listed with the status that it begins with,
 * which may change as the fault travels. The values cross the wire. */
enum bpsr_cause {
    BPSR_CAUSE_NONE,
    BPSR_CAUSE_HUNG_UP,        /* PEER: the other end closed, for a reason that only it knows. */
    BPSR_CAUSE_SILENT,         /* PEER: nothing came from it in time. */
    BPSR_CAUSE_NETWORK,        /* PEER: the connection failed, or damaged what it carried. */
    BPSR_CAUSE_UNREACHABLE,    /* PEER: no connection came about. Another dial may succeed. */
    BPSR_CAUSE_REFUSED,        /* CONFIG: one end won't deal with the other, now or later. */
    BPSR_CAUSE_PROTOCOL,       /* PROTOCOL: it sent something malformed or out of turn. */
    BPSR_CAUSE_NO_MEMORY,      /* RESOURCE */
    BPSR_CAUSE_NO_DESCRIPTORS, /* RESOURCE */
    BPSR_CAUSE_LIMIT,          /* RESOURCE: a limit of the settings, or of bpsr itself. */
    BPSR_CAUSE_COUNT,
};

enum bpsr_node_kind {
    BPSR_NODE_NONE,
    BPSR_NODE_RANK,
    BPSR_NODE_SERVER,
    BPSR_NODE_SCHEDULER,
};

/* As it lies on the wire. */
struct bpsr_node_id {
    uint32_t kind;
    uint32_t number; /* As in "rank 3" and "server 0". */
};

/* Zeroed fields mean no particular cause, and no node. */
struct bpsr_fault {
    int status; /* A bpsr_status; 0 while nothing has failed. */
    enum bpsr_cause cause;
    struct bpsr_node_id culprit;  /* The node that failed, or was lost. */
    struct bpsr_node_id reporter; /* Another that saw it. */
    /* These two stay off the wire. */
    int error;             /* The errno value behind a connection's failure, or 0. */
    bool is_verdict;       /* The peer broke the link to pass it on, for want of a scheduler. */
    uint16_t guess_offset; /* Where text passes from what was seen to a guess, or 0. */
    char text[BPSR_FAULT_BYTES];
};

/* Both make a new fault that concerns no node, cut a long sentence short, and return its status.
 * Here and below, the arguments may point into fault. */
int bpsr_fail(struct bpsr_fault *fault, int status, const char *format, ...) BPSR_PRINTF(3, 4);
int bpsr_fail_because(struct bpsr_fault *fault, enum bpsr_cause cause, const char *format, ...)
    BPSR_PRINTF(3, 4);

/* Gives fault a new sentence, as to add context, and keeps its facts. Returns its status. */
int bpsr_fault_reword(struct bpsr_fault *fault, const char *format, ...) BPSR_PRINTF(2, 3);

/* Adds ", so " and a guess, which whoever learns better can drop. */
void bpsr_fault_add_guess(struct bpsr_fault *fault, const char *guess);
void bpsr_fault_drop_guess(struct bpsr_fault *fault);

extern const struct bpsr_fault bpsr_no_memory;

/* The fault, if an errno value means that this node ran out of descriptors or memory; else NULL. */
const struct bpsr_fault *bpsr_shortage(int error);

/* This thread's last failure, which bpsr_error() shows. */
struct bpsr_fault *bpsr_thread_fault(void);

/* Static text for an errno value. */
const char *bpsr_errno_text(int error);

#define BPSR_NO_MEMORY "this node ran out of memory; raise its limits, such as ulimit -v and -d"

/* The sentence of bpsr_shortage, or NULL. */
const char *bpsr_shortage_text(int error);

#endif
