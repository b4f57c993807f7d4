#include "net/stream.h"

#include <errno.h>
#include <stdarg.h>

void bpsr_stream_fail(struct bpsr_stream *stream, int status, const char *format, ...) {
    char reason[BPSR_LINK_REASON_BYTES];
    va_list arguments;
    va_start(arguments, format);
    bpsr_text_vformat(reason, sizeof reason, format, arguments);
    va_end(arguments);
    stream->handler->failed(stream->user, status, reason);
}

void bpsr_stream_fail_for_result(struct bpsr_stream *stream, int result) {
    if (result == 0 || result == -ECONNRESET || result == -EPIPE)
        bpsr_stream_fail(stream, BPSR_ERR_PEER, BPSR_HUNG_UP ", so it has probably died");
    else if (result == -EFAULT)
        bpsr_stream_fail(stream, BPSR_ERR_DEVICE,
                         "a tensor is not in host memory, or has been freed; for one on a GPU, set "
                         "memory to BPSR_MEMORY_CUDA");
    else if (result == -ENOMEM || result == -ENOBUFS)
        bpsr_stream_fail(stream, BPSR_ERR_RESOURCE, BPSR_NO_MEMORY);
    else
        bpsr_stream_fail(stream, BPSR_ERR_PEER, "its connection failed: %s",
                         bpsr_errno_text(-result));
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
                                 char reason[BPSR_LINK_REASON_BYTES]) {
    below(stream)->type->explain_silence(below(stream), seconds, reason);
}

void bpsr_filter_failed(void *filter, int status, const char *reason) {
    const struct bpsr_stream *stream = &((struct bpsr_filter *)filter)->stream;
    stream->handler->failed(stream->user, status, reason);
}
