#include "net/fetch.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "base/util.h"
#include "reactor/offload.h"

struct request {
    struct bpsr_credentials credentials;
    struct bpsr_log log;
};

static void load(const void *argument, void *reply) {
    const struct request *request = argument;
    struct bpsr_fetched *result = reply;
    result->credentials = request->credentials;
    bpsr_credentials_load(&result->credentials, true, &request->log, &result->fault);
}

static int fail(struct bpsr_fetch *fetch, int error) {
    struct bpsr_fault *fault = &fetch->result.fault;
    if (bpsr_shortage(error) != NULL)
        *fault = *bpsr_shortage(error);
    else
        bpsr_fail(fault, BPSR_ERR_RESOURCE, "%s", bpsr_errno_text(error));
    return bpsr_fault_reword(fault, "can't read the token file: %s", fault->text);
}

static void received(struct bpsr_io *io, int result) {
    struct bpsr_fetch *fetch = BPSR_CONTAINER(io, struct bpsr_fetch, io);
    bpsr_io_release(fetch->core, io);
    close(io->fd);
    if (result != sizeof fetch->result)
        fail(fetch, result < 0 ? -result : EPIPE);
    fetch->done(fetch);
}

int bpsr_fetch_start(struct bpsr_fetch *fetch, struct bpsr_core *core,
                     const struct bpsr_credentials *credentials, const struct bpsr_log *log,
                     void (*done)(struct bpsr_fetch *fetch)) {
    struct request request = {*credentials, *log};
    int fd = bpsr_offload(load, &request, sizeof request, sizeof fetch->result);
    explicit_bzero(&request, sizeof request);
    if (fd < 0)
        return fail(fetch, -fd);
    *fetch = (struct bpsr_fetch){.core = core,
                                 .done = done,
                                 .vector = {&fetch->result, sizeof fetch->result},
                                 .io = {.kind = BPSR_IO_RECEIVE,
                                        .fd = fd,
                                        .message = {.msg_iov = &fetch->vector, .msg_iovlen = 1},
                                        .done = received}};
    bpsr_io_submit(core, &fetch->io);
    return 0;
}
