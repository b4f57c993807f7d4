#include "base/id.h"

#include <string.h>
#include <xxhash.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "bpsr's identities and tensors are little-endian on the wire"
#endif

static struct bpsr_id hash(const void *bytes, size_t length) {
    XXH128_hash_t value = XXH3_128bits(bytes, length);
    return (struct bpsr_id){value.low64, value.high64};
}

uint64_t bpsr_digest(const void *bytes, size_t length) {
    return XXH3_64bits(bytes, length);
}

struct bpsr_id bpsr_id_of_text(const char *text) {
    return hash(text, strlen(text));
}

struct bpsr_id bpsr_id_with_number(struct bpsr_id id, uint64_t number) {
    uint64_t words[] = {id.low, id.high, number};
    return hash(words, sizeof words);
}

struct bpsr_id bpsr_id_with_id(struct bpsr_id id, struct bpsr_id other) {
    struct bpsr_id both[] = {id, other};
    return hash(both, sizeof both);
}

struct bpsr_id bpsr_id_with_text(struct bpsr_id id, const char *text) {
    return bpsr_id_with_id(id, bpsr_id_of_text(text));
}
