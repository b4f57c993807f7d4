#include "worker/journal/sample.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "worker/journal/timeline.h"

struct shown {
    char text[32];
};

static double float16_value(uint16_t bits) {
    int exponent = bits >> 10 & 0x1f, fraction = bits & 0x3ff;
    double magnitude = ldexp(exponent > 0 ? fraction + 1024 : 2 * fraction, exponent - 25);
    if (exponent == 0x1f)
        magnitude = fraction == 0 ? INFINITY : NAN;
    return bits >> 15 ? -magnitude : magnitude;
}

static struct shown show(bpsr_type type, const uint8_t *element) {
    union {
        uint64_t bits;
        float single;
        double twice;
    } value = {0};
    struct shown shown;
    size_t bytes = bpsr_type_size(type);
    memcpy(&value, element, bytes);
    if (type == BPSR_BFLOAT16)
        value.bits <<= 16;
    if (type == BPSR_FLOAT64)
        bpsr_text_format(shown.text, sizeof shown.text, "%.17g", value.twice);
    else if (type == BPSR_FLOAT32 || type == BPSR_BFLOAT16 || type == BPSR_FLOAT16)
        bpsr_text_format(shown.text, sizeof shown.text, "%.9g",
                         type == BPSR_FLOAT16 ? float16_value((uint16_t)value.bits) : value.single);
    else if (type == BPSR_UINT8 || type == BPSR_BOOL)
        bpsr_text_format(shown.text, sizeof shown.text, "%" PRIu64, value.bits);
    else
        bpsr_text_format(shown.text, sizeof shown.text, "%" PRId64,
                         (int64_t)(value.bits << (64 - 8 * bytes)) >> (64 - 8 * bytes));
    return shown;
}

void bpsr_sample_log(const struct bpsr_partition *partition, bool has_begun) {
    const struct bpsr_op *op = partition->op;
    const char *wanted = op->context->settings.sampled; /* A name, or a partition's key. */
    if (wanted[0] == '\0' || bpsr_collective_is_on_state(op->description.collective))
        return;
    char *end;
    uint64_t key = strtoull(wanted, &end, strchr(wanted, 'x') != NULL ? 16 : 10);
    uint64_t own_key = bpsr_timeline_key(op->series, partition->number);
    if (strcmp(op->name, wanted) != 0 && (*end != '\0' || key != own_key))
        return;
    bool is_coded = partition->stage == BPSR_STAGE_PUSH_PULL && partition->records.code != NULL;
    const uint8_t *out = is_coded ? partition->out : partition->visit.out;
    /* Where nothing came back, what went out. */
    bool is_result = has_begun && out != NULL;
    const uint8_t *values = is_result ? out : is_coded ? partition->in : partition->visit.in;
    if (!has_begun)
        values = op->description.memory == BPSR_MEMORY_HOST ? partition->in : NULL;
    if (values == NULL)
        return;
    bpsr_type type = op->description.type;
    bpsr_log(&op->context->log, BPSR_LOG_NOTICE,
             "%s, key %" PRIu64 ": %s %s its %s runs from %s to %s", bpsr_op_label(op).text,
             own_key, has_begun ? "after" : "before",
             is_coded && is_result ? "DECOMPRESS" : bpsr_stage_name(partition->stage),
             is_result ? "result" : "input", show(type, values).text,
             show(type, values + partition->bytes - bpsr_type_size(type)).text);
}
