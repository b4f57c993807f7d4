#include "net/stream.h"

#include <errno.h>

void bpsr_stream_fail(struct bpsr_stream *stream, const struct bpsr_fault *fault) {
    stream->handler->failed(stream->user, fault);
}

void bpsr_stream_fail_for_result(struct bpsr_stream *stream, int result) {
    struct bpsr_fault fault;
    if (result == 0 || result == -ECONNRESET || result == -EPIPE) {
        bpsr_fail_because(&fault, BPSR_CAUSE_HUNG_UP, "its connection closed");
        bpsr_fault_add_guess(&fault, "it has probably died");
    } else if (result == -EFAULT) {
        bpsr_fail(&fault, BPSR_ERR_DEVICE,
                  "a tensor is not in host memory, or has been freed; for one on a GPU, set "
                  "memory to BPSR_MEMORY_CUDA");
    } else if (result == -ENOMEM || result == -ENOBUFS) {
        fault = bpsr_no_memory;
    } else {
        bpsr_fail_because(&fault, BPSR_CAUSE_NETWORK, "its connection failed: %s",
                          bpsr_errno_text(-result));
    }
    fault.error = -result;
    bpsr_stream_fail(stream, &fault);
}

/* ---- Filters ---- */

void bpsr_filter_insert(struct bpsr_filter *filter, struct bpsr_stream **top,
                        const struct bpsr_stream_type *type,
                        const struct bpsr_stream_handler *handler) {
    struct bpsr_stream *below = *top;
    *filter = (struct bpsr_filter){{type, below->handler, below->user}, below};
    below->handler = handler;
    below->user = filter;
    *top = &filter->stream;
}

static struct bpsr_stream *below(const struct bpsr_stream *stream) {
    return BPSR_CONTAINER(stream, struct bpsr_filter, stream)->below;
}

void bpsr_filter_flush(struct bpsr_stream *stream) {
    below(stream)->type->flush(below(stream));
}

void bpsr_filter_end(struct bpsr_stream *stream) {
    below(stream)->type->end(below(stream));
}

void bpsr_filter_close(struct bpsr_stream *stream) {
    below(stream)->type->close(below(stream));
}

void bpsr_filter_pulse(struct bpsr_stream *stream) {
    if (below(stream)->type->pulse != NULL)
        below(stream)->type->pulse(below(stream));
}

void bpsr_filter_explain_silence(const struct bpsr_stream *stream, double seconds,
                                 struct bpsr_fault *fault) {
    below(stream)->type->explain_silence(below(stream), seconds, fault);
}

void bpsr_filter_failed(void *filter, const struct bpsr_fault *fault) {
    bpsr_stream_fail(&((struct bpsr_filter *)filter)->stream, fault);
}
