/* Takes a run through its method record by record, with momentum and error feedback around it. */
#include "ops/compress.h"

#include "ops/kernels.h"
#include "ops/methods.h"

static const struct bpsr_method_calls *const methods[] = {
    [BPSR_METHOD_FLOAT32] = &bpsr_method_cast,    [BPSR_METHOD_FLOAT16] = &bpsr_method_cast,
    [BPSR_METHOD_BFLOAT16] = &bpsr_method_cast,   [BPSR_METHOD_INT8] = &bpsr_method_int8,
    [BPSR_METHOD_ONEBIT] = &bpsr_method_onebit,   [BPSR_METHOD_TOPK] = &bpsr_method_topk,
    [BPSR_METHOD_RANDOMK] = &bpsr_method_randomk, [BPSR_METHOD_DITHERING] = &bpsr_method_dithering,
};

/* The current record of a run, which has ended when its count is 0. */
struct cursor {
    struct bpsr_record record;
    const struct bpsr_method_calls *method;
    size_t element, byte; /* Where it starts in the run's tensor and in its records. */
    float *values, *velocity, *decoded;
};

static void measure(struct cursor *cursor) {
    const struct bpsr_coding *coding = cursor->record.coding;
    size_t left = coding->count - cursor->element, whole = coding->compressor.record_elements;
    cursor->record.count = left < whole ? left : whole;
}

static struct cursor first_of(const struct bpsr_coding *coding) {
    BPSR_ASSERT(coding->compressor.method != BPSR_METHOD_NONE &&
                bpsr_compressor_is_valid(&coding->compressor));
    size_t blocks = (coding->compressor.record_elements + BPSR_SIGN_BLOCK - 1) / BPSR_SIGN_BLOCK;
    size_t room = blocks * BPSR_SIGN_BLOCK;
    float *scratch = coding->scratch;
    struct cursor cursor = {
        .record = {.coding = coding,
                   .kernels = coding->kernels->coding,
                   .number = coding->first_record,
                   .work = {scratch + 2 * room, scratch + 3 * room}},
        .method = methods[coding->compressor.method],
        .values = scratch,
        .velocity = scratch + room,
        .decoded = scratch + 2 * room,
    };
    measure(&cursor);
    return cursor;
}

static void advance(struct cursor *cursor) {
    cursor->element += cursor->record.count;
    cursor->byte += cursor->record.coding->compressor.record_bytes;
    cursor->record.number++;
    measure(cursor);
}

static void decode_into(float *values, const struct cursor *cursor, const void *records) {
    const char *in = (const char *)records + cursor->byte;
    if (cursor->method->decode != NULL) {
        cursor->method->decode(&cursor->record, values, in);
    } else {
        memset(values, 0, cursor->record.count * sizeof(float));
        cursor->method->add(&cursor->record, values, 1, in);
    }
}

/* The next call's factors assume that this call's were applied. What no longer fits is dropped, or
 * it would spoil every later call. */
static void change_units(float *state, float factor, size_t count) {
    for (size_t i = 0; i < count; i++)
        state[i] = bpsr_is_finite(state[i] * factor) ? state[i] * factor : 0;
}

/* Encodes the cursor's values. velocity is the record's own part, or NULL. */
static void encode_values(const struct cursor *cursor, void *records, float *velocity) {
    const struct bpsr_record *record = &cursor->record;
    const struct bpsr_coding *coding = record->coding;
    const struct bpsr_coding_kernels *kernels = record->kernels;
    float *values = cursor->values;
    float *residual = coding->residual != NULL ? coding->residual + cursor->element : NULL;
    size_t count = record->count;
    if (velocity != NULL) {
        kernels->add_scaled(cursor->velocity, values, coding->velocity_factor, velocity, count);
        kernels->add_scaled(values, values, coding->momentum, cursor->velocity, count);
    }
    if (residual != NULL)
        kernels->add_scaled(values, values, coding->residual_factor, residual, count);

    char *out = (char *)records + cursor->byte;
    memset(out, 0, coding->compressor.record_bytes);
    bool is_finite = cursor->method->encode(record, out, values);
    if (!is_finite)
        memset(out, 0xff, coding->compressor.record_bytes); /* Every float in it is NaN. */
    if (residual == NULL && velocity == NULL)
        return;

    if (is_finite)
        decode_into(cursor->decoded, cursor, records);
    if (cursor->method == &bpsr_method_cast)
        is_finite = bpsr_is_finite(bpsr_largest_of(record, cursor->decoded));
    if (residual != NULL && is_finite)
        kernels->add_scaled(residual, values, -1, cursor->decoded, count);
    else if (residual != NULL)
        change_units(residual, coding->residual_factor, count);
    if (velocity != NULL && is_finite)
        memcpy(velocity, cursor->velocity, count * sizeof(float));
    else if (velocity != NULL && coding->momentum > 0)
        change_units(velocity, coding->velocity_factor / coding->momentum, count);
}

void bpsr_encode(const struct bpsr_coding *coding, void *records, const void *in, bpsr_type type) {
    size_t element_bytes = bpsr_type_size(type);
    for (struct cursor at = first_of(coding); at.record.count > 0; advance(&at)) {
        at.record.kernels->widen(at.values, (const char *)in + at.element * element_bytes, type,
                                 at.record.count);
        encode_values(&at, records,
                      coding->velocity != NULL ? coding->velocity + at.element : NULL);
    }
}

void bpsr_decode(const struct bpsr_coding *coding, void *out, bpsr_type type, const void *records) {
    size_t element_bytes = bpsr_type_size(type);
    for (struct cursor at = first_of(coding); at.record.count > 0; advance(&at)) {
        decode_into(at.values, &at, records);
        at.record.kernels->narrow((char *)out + at.element * element_bytes, type, at.values,
                                  at.record.count);
    }
}

void bpsr_recode(const struct bpsr_coding *coding, void *records, const void *const *inputs,
                 const float *weights, uint32_t input_count) {
    for (struct cursor at = first_of(coding); at.record.count > 0; advance(&at)) {
        memset(at.values, 0, at.record.count * sizeof(float));
        for (uint32_t i = 0; i < input_count; i++) {
            const char *in = (const char *)inputs[i] + at.byte;
            if (at.method->add != NULL) {
                at.method->add(&at.record, at.values, weights[i], in);
            } else {
                at.method->decode(&at.record, at.decoded, in);
                at.record.kernels->add_scaled(at.values, at.values, weights[i], at.decoded,
                                              at.record.count);
            }
        }
        encode_values(&at, records, NULL);
    }
}
