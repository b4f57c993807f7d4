#include "ops/reduce.h"

#include <string.h>

#include "base/error.h"
#include "ops/kernels.h"
#include "ops/level.h"

static bool type_is_float(bpsr_type type) {
    return type == BPSR_FLOAT16 || type == BPSR_BFLOAT16 || type == BPSR_FLOAT32 ||
           type == BPSR_FLOAT64;
}

bool bpsr_rule_applies(bpsr_rule rule, bpsr_type type) {
    bool bitwise = rule == BPSR_BAND || rule == BPSR_BOR || rule == BPSR_BXOR;
    return bpsr_rule_name(rule) != NULL && bpsr_type_name(type) != NULL &&
           !(bitwise && type_is_float(type));
}

void bpsr_combine(const struct bpsr_kernels *kernels, const struct bpsr_reduction *reduction,
                  void *out, const void *const *inputs, size_t count) {
    BPSR_ASSERT(bpsr_rule_applies(reduction->rule, reduction->type));
    BPSR_ASSERT(reduction->machine_count > 0);
    if (count == 0)
        return;

    uint32_t input_count = 0;
    for (uint32_t machine = 0; machine < reduction->machine_count; machine++)
        input_count += reduction->is_partial != NULL && reduction->is_partial[machine]
                           ? 1
                           : reduction->machine_sizes[machine];

    if (input_count == 1) {
        if (out != inputs[0])
            memcpy(out, inputs[0], count * bpsr_type_size(reduction->type));
    } else if (type_is_float(reduction->type)) {
        struct bpsr_level level = bpsr_level_of_result(reduction);
        level.makes_partials = true;
        bpsr_level_run(kernels, &level, out, inputs, count);
    } else {
        /* Nothing is rounded, so the machines make no difference. */
        struct bpsr_pass pass = {.type = reduction->type,
                                 .rule = reduction->rule,
                                 .inputs = inputs,
                                 .input_count = input_count,
                                 .out = out};
        bpsr_kernels_pass(kernels, &pass, count);
    }
}

bool bpsr_rule_has_partials(bpsr_rule rule, bpsr_type type) {
    return rule != BPSR_AVG || type_is_float(type);
}

void bpsr_combine_partial(const struct bpsr_kernels *kernels,
                          const struct bpsr_reduction *reduction, void *out,
                          const void *const *inputs, size_t count) {
    BPSR_ASSERT(reduction->machine_count == 1 &&
                bpsr_rule_has_partials(reduction->rule, reduction->type));
    if (!type_is_float(reduction->type)) {
        bpsr_combine(kernels, reduction, out, inputs, count);
        return;
    }
    struct bpsr_level level =
        bpsr_level_of_machine(reduction->type, reduction->rule, reduction->machine_sizes[0]);
    bpsr_level_run(kernels, &level, out, inputs, count);
}
