/* A result is a frame by which a bpsr-server ends a piece or a slot. It may reach only some members
 * before the server is lost, so each machine keeps it until the server confirms that all have it.
 * These are the copies that travel after a loss. Any one thread. */
#ifndef BPSR_NET_RESULTS_H
#define BPSR_NET_RESULTS_H

#include "base/list.h"
#include "net/wire.h"

/* From malloc. The frame and the body are together the body of a RESULT. */
struct bpsr_result {
    struct bpsr_list node;
    struct bpsr_frame frame;
    uint8_t body[];
};

static inline bool bpsr_frame_is_result(const struct bpsr_frame *frame) {
    return frame->result != 0 &&
           (frame->kind == BPSR_FRAME_ANSWER || frame->kind == BPSR_FRAME_AGREED ||
            frame->kind == BPSR_FRAME_FAIL);
}

/* NULL without the memory. */
struct bpsr_result *bpsr_result_new(const struct bpsr_frame *frame, const void *body);

/* From a RESULT. NULL if the codec has become bad. */
struct bpsr_result *bpsr_result_read(struct bpsr_codec *codec);

/* The RESULT whose body is &result->frame. */
static inline struct bpsr_frame bpsr_result_frame(const struct bpsr_result *result) {
    return (struct bpsr_frame){.kind = BPSR_FRAME_RESULT,
                               .length = BPSR_FRAME_BYTES + result->frame.length};
}

/* Empties the list. */
void bpsr_results_free(struct bpsr_list *results);

#endif
