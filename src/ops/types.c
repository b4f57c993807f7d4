#include "bpsr.h"

struct type_facts {
    const char *name;
    size_t bytes;
};

static const struct type_facts types[] = {
    [BPSR_FLOAT16] = {"float16", 2}, [BPSR_BFLOAT16] = {"bfloat16", 2},
    [BPSR_FLOAT32] = {"float32", 4}, [BPSR_FLOAT64] = {"float64", 8},
    [BPSR_INT8] = {"int8", 1},       [BPSR_UINT8] = {"uint8", 1},
    [BPSR_INT16] = {"int16", 2},     [BPSR_INT32] = {"int32", 4},
    [BPSR_INT64] = {"int64", 8},     [BPSR_BOOL] = {"bool", 1},
};

static const char *const rule_names[] = {
    [BPSR_SUM] = "sum",   [BPSR_AVG] = "avg",   [BPSR_MIN] = "min", [BPSR_MAX] = "max",
    [BPSR_PROD] = "prod", [BPSR_BAND] = "band", [BPSR_BOR] = "bor", [BPSR_BXOR] = "bxor",
};

static struct type_facts type_facts(bpsr_type type) {
    return (size_t)type < sizeof(types) / sizeof(types[0]) ? types[type] : (struct type_facts){0};
}

size_t bpsr_type_size(bpsr_type type) {
    return type_facts(type).bytes;
}

const char *bpsr_type_name(bpsr_type type) {
    return type_facts(type).name;
}

const char *bpsr_rule_name(bpsr_rule rule) {
    return (size_t)rule < sizeof(rule_names) / sizeof(rule_names[0]) ? rule_names[rule] : NULL;
}
