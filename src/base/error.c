#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/c_locale.h"
#include "base/text.h"

static _Thread_local struct bpsr_fault thread_fault;

const struct bpsr_fault bpsr_no_memory = {
    .status = BPSR_ERR_RESOURCE, .cause = BPSR_CAUSE_NO_MEMORY, .text = BPSR_NO_MEMORY};

BPSR_PRINTF(2, 0)
static void write_text(struct bpsr_fault *fault, const char *format, va_list arguments) {
    char text[BPSR_FAULT_BYTES];
    bpsr_text_vformat(text, sizeof text, format, arguments);
    memcpy(fault->text, text, strlen(text) + 1);
    fault->guess_offset = 0;
}

static int set_facts(struct bpsr_fault *fault, int status, enum bpsr_cause cause) {
    fault->status = status;
    fault->cause = cause;
    fault->culprit = fault->reporter = (struct bpsr_node_id){0};
    fault->error = 0;
    fault->is_verdict = false;
    return status;
}

static int status_of(enum bpsr_cause cause) {
    switch (cause) {
    case BPSR_CAUSE_REFUSED:
        return BPSR_ERR_CONFIG;
    case BPSR_CAUSE_PROTOCOL:
        return BPSR_ERR_PROTOCOL;
    case BPSR_CAUSE_NO_MEMORY:
    case BPSR_CAUSE_NO_DESCRIPTORS:
    case BPSR_CAUSE_LIMIT:
        return BPSR_ERR_RESOURCE;
    default:
        return BPSR_ERR_PEER;
    }
}

int bpsr_fail(struct bpsr_fault *fault, int status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_text(fault, format, arguments);
    va_end(arguments);
    return set_facts(fault, status, BPSR_CAUSE_NONE);
}

int bpsr_fail_because(struct bpsr_fault *fault, enum bpsr_cause cause, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_text(fault, format, arguments);
    va_end(arguments);
    return set_facts(fault, status_of(cause), cause);
}

int bpsr_fault_reword(struct bpsr_fault *fault, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    write_text(fault, format, arguments);
    va_end(arguments);
    return fault->status;
}

void bpsr_fault_add_guess(struct bpsr_fault *fault, const char *guess) {
    fault->guess_offset = (uint16_t)strlen(fault->text);
    bpsr_text_append(fault->text, sizeof fault->text, ", so %s", guess);
}

void bpsr_fault_drop_guess(struct bpsr_fault *fault) {
    if (fault->guess_offset != 0)
        fault->text[fault->guess_offset] = '\0';
    fault->guess_offset = 0;
}

struct bpsr_fault *bpsr_thread_fault(void) {
    return &thread_fault;
}

const char *bpsr_error(void) {
    return thread_fault.status != 0 ? thread_fault.text : "no error";
}

const char *bpsr_errno_text(int error) {
    /* glibc writes into the buffer only for a number that it doesn't know. */
    char unknown[32];
    locale_t hosts = uselocale(bpsr_c_locale()); /* A translation would be read from a file. */
    const char *text = strerror_r(error, unknown, sizeof unknown);
    uselocale(hosts);
    return text != unknown ? text : "unknown error";
}

const struct bpsr_fault *bpsr_shortage(int error) {
    static const struct bpsr_fault in_process = {
        .status = BPSR_ERR_RESOURCE,
        .cause = BPSR_CAUSE_NO_DESCRIPTORS,
        .text = "this node is out of descriptors; raise ulimit -n"};
    static const struct bpsr_fault in_machine = {
        .status = BPSR_ERR_RESOURCE,
        .cause = BPSR_CAUSE_NO_DESCRIPTORS,
        .text = "this node's machine is out of descriptors; raise the sysctl fs.file-max"};
    switch (error) {
    case EMFILE:
        return &in_process;
    case ENFILE:
        return &in_machine;
    case ENOMEM:
    case ENOBUFS:
        return &bpsr_no_memory;
    default:
        return NULL;
    }
}

const char *bpsr_shortage_text(int error) {
    const struct bpsr_fault *shortage = bpsr_shortage(error);
    return shortage != NULL ? shortage->text : NULL;
}

const char *bpsr_status_name(int status) {
    static const char *const names[] = {
        "BPSR_OK",           "BPSR_PENDING",      "BPSR_ERR_ARGUMENT",
        "BPSR_ERR_CONFIG",   "BPSR_ERR_MISMATCH", "BPSR_ERR_LEFT",
        "BPSR_ERR_PEER",     "BPSR_ERR_TIMEOUT",  "BPSR_ERR_CANCELLED",
        "BPSR_ERR_RESOURCE", "BPSR_ERR_PROTOCOL", "BPSR_ERR_UNSUPPORTED",
        "BPSR_ERR_DEVICE",   "BPSR_ERR_REGROUP",
    };
    return status <= 0 && status >= BPSR_ERR_REGROUP ? names[-status] : NULL;
}

const char *bpsr_version(void) {
    return PACKAGE_VERSION;
}
