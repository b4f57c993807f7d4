/* Reads or writes little-endian fields, so that one function states a message's layout for both
 * directions. Running off the end sets bad, and reads then give zeros. */
#ifndef BPSR_NET_CODEC_H
#define BPSR_NET_CODEC_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "base/text.h"

struct bpsr_codec {
    uint8_t *bytes;
    size_t capacity, used;
    bool writing, bad;
    bool lacks_memory; /* It is bad through no fault of the input. */
};

static inline struct bpsr_codec bpsr_reader(const void *bytes, size_t length) {
    return (struct bpsr_codec){.bytes = (uint8_t *)bytes, .capacity = length};
}

static inline struct bpsr_codec bpsr_writer(void *bytes, size_t capacity) {
    return (struct bpsr_codec){.bytes = bytes, .capacity = capacity, .writing = true};
}

static inline void bpsr_code_bytes(struct bpsr_codec *codec, void *field, size_t length) {
    if (codec->bad || length > codec->capacity - codec->used) {
        codec->bad = true;
        if (!codec->writing)
            memset(field, 0, length);
        return;
    }
    if (codec->writing)
        memcpy(codec->bytes + codec->used, field, length);
    else
        memcpy(field, codec->bytes + codec->used, length);
    codec->used += length;
}

/* Like bpsr_code_bytes, but reading points into the input instead of copying it. */
static inline void bpsr_code_view(struct bpsr_codec *codec, const void **view, size_t length) {
    if (codec->writing) {
        if (length > 0)
            bpsr_code_bytes(codec, (void *)*view, length);
        return;
    }
    *view = codec->bytes + codec->used;
    codec->bad |= length > codec->capacity - codec->used;
    codec->used += codec->bad ? 0 : length;
}

/* For fixed-width integers, and arrays or structs of them without padding. */
#define BPSR_CODE(codec, field) bpsr_code_bytes(codec, &(field), sizeof(field))

/* A 16-bit length, then that many bytes. What is read is made safe to print. */
static inline void bpsr_code_text(struct bpsr_codec *codec, char *text, size_t capacity) {
    uint16_t length = codec->writing ? (uint16_t)strlen(text) : 0;
    BPSR_CODE(codec, length);
    if (length >= capacity) {
        codec->bad = true;
        length = 0;
    }
    bpsr_code_bytes(codec, text, length);
    if (!codec->writing) {
        text[length] = '\0';
        bpsr_text_tame(text);
    }
}

#define BPSR_CODE_TEXT(codec, field) bpsr_code_text(codec, field, sizeof(field))

#endif
