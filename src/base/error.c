#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"

static _Thread_local struct bpsr_fault thread_fault;

int bpsr_fail(struct bpsr_fault *fault, int status, const char *format, ...) {
    /* The arguments may point into fault, to add context to its sentence. */
    char text[BPSR_FAULT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    bpsr_text_vformat(text, sizeof text, format, arguments);
    va_end(arguments);
    memcpy(fault->text, text, strlen(text) + 1);
    fault->status = status;
    return status;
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
    const char *text = strerror_r(error, unknown, sizeof unknown);
    return text != unknown ? text : "unknown error";
}

const char *bpsr_shortage_text(int error) {
    switch (error) {
    case EMFILE:
        return "this node is out of descriptors; raise ulimit -n";
    case ENFILE:
        return "this node's machine is out of descriptors; raise the sysctl fs.file-max";
    case ENOMEM:
    case ENOBUFS:
        return BPSR_NO_MEMORY;
    default:
        return NULL;
    }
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
