#include "net/results.h"

struct bpsr_result *bpsr_result_new(const struct bpsr_frame *frame, const void *body) {
    struct bpsr_result *result = malloc(sizeof *result + frame->length);
    if (result == NULL)
        return NULL;
    result->frame = *frame;
    if (frame->length > 0)
        memcpy(result->body, body, frame->length);
    return result;
}

struct bpsr_result *bpsr_result_read(struct bpsr_codec *codec) {
    struct bpsr_frame frame = {0};
    BPSR_CODE(codec, frame);
    const uint8_t *body = codec->bytes + codec->used;
    codec->bad |= frame.length != codec->capacity - codec->used || !bpsr_frame_is_result(&frame) ||
                  frame.length > BPSR_MAX_PIECE_BYTES;
    struct bpsr_result *result = codec->bad ? NULL : bpsr_result_new(&frame, body);
    codec->lacks_memory = !codec->bad && result == NULL;
    codec->bad = result == NULL;
    return result;
}

void bpsr_results_free(struct bpsr_list *results) {
    for (struct bpsr_list *node; (node = bpsr_list_pop(results)) != NULL;)
        free(BPSR_CONTAINER(node, struct bpsr_result, node));
}
