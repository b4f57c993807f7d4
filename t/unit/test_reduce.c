#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include <cmocka.h>

#include "../kernels/checks.h"
#include "base/util.h"

/* The best comes first. */
static const char *const set_names[] = {"avx512", "avx2", "neon", "scalar"};

struct set_check {
    const char *set_name;
    const struct check *check;
    char name[64];
};

static void test_types_have_names_and_sizes(void **state) {
    (void)state;
    static const char *const names[] = {"float16", "bfloat16", "float32", "float64", "int8",
                                        "uint8",   "int16",    "int32",   "int64",   "bool"};
    static const size_t sizes[] = {2, 2, 4, 8, 1, 1, 2, 4, 8, 1};
    for (bpsr_type type = BPSR_FLOAT16; type <= BPSR_BOOL; type++) {
        assert_string_equal(bpsr_type_name(type), names[type - BPSR_FLOAT16]);
        assert_int_equal(bpsr_type_size(type), sizes[type - BPSR_FLOAT16]);
    }
    static const int unknown[] = {-1, 0, BPSR_BOOL + 1};
    for (size_t i = 0; i < BPSR_COUNT(unknown); i++) {
        assert_null(bpsr_type_name((bpsr_type)unknown[i]));
        assert_int_equal(bpsr_type_size((bpsr_type)unknown[i]), 0);
        assert_false(bpsr_rule_applies(BPSR_SUM, (bpsr_type)unknown[i]));
    }
}

static void test_rules_have_names(void **state) {
    (void)state;
    static const char *const names[] = {"sum", "avg", "min", "max", "prod", "band", "bor", "bxor"};
    for (bpsr_rule rule = BPSR_SUM; rule <= BPSR_BXOR; rule++)
        assert_string_equal(bpsr_rule_name(rule), names[rule - BPSR_SUM]);
    static const int unknown[] = {-1, 0, BPSR_BXOR + 1};
    for (size_t i = 0; i < BPSR_COUNT(unknown); i++) {
        assert_null(bpsr_rule_name((bpsr_rule)unknown[i]));
        assert_false(bpsr_rule_applies((bpsr_rule)unknown[i], BPSR_INT32));
    }
}

static void test_bitwise_rules_exclude_floats(void **state) {
    (void)state;
    for (bpsr_type type = BPSR_FLOAT16; type <= BPSR_BOOL; type++)
        for (bpsr_rule rule = BPSR_SUM; rule <= BPSR_BXOR; rule++)
            assert_int_equal(bpsr_rule_applies(rule, type),
                             type > BPSR_FLOAT64 || rule < BPSR_BAND);
}

static void test_auto_is_the_best_set(void **state) {
    (void)state;
    const struct bpsr_kernels *best = NULL;
    for (size_t i = 0; i < BPSR_COUNT(set_names) && best == NULL; i++)
        best = bpsr_kernels_find(set_names[i]);
    assert_non_null(bpsr_kernels_find("scalar"));
    assert_ptr_equal(bpsr_kernels_find("auto"), best);
    assert_null(bpsr_kernels_find("sse"));
    assert_null(bpsr_kernels_find(""));
}

static void test_set_passes_check(void **state) {
    const struct set_check *test = *state;
    const struct bpsr_kernels *kernels = bpsr_kernels_find(test->set_name);
    if (kernels == NULL) {
        print_message("This processor can't run the %s kernels.\n", test->set_name);
        skip();
        return;
    }
    assert_string_equal(bpsr_kernels_name(kernels), test->set_name);
    assert_true(test->check->passes(kernels));
}

int main(void) {
    const struct CMUnitTest names[] = {
        cmocka_unit_test(test_types_have_names_and_sizes),
        cmocka_unit_test(test_rules_have_names),
        cmocka_unit_test(test_bitwise_rules_exclude_floats),
        cmocka_unit_test(test_auto_is_the_best_set),
    };
    struct set_check states[BPSR_COUNT(set_names) * CHECK_COUNT];
    struct CMUnitTest arithmetic[BPSR_COUNT(states)];
    for (size_t i = 0; i < BPSR_COUNT(states); i++) {
        struct set_check *test = &states[i];
        test->set_name = set_names[i / CHECK_COUNT];
        test->check = &checks[i % CHECK_COUNT];
        snprintf(test->name, sizeof(test->name), "%s: %s", test->set_name, test->check->name);
        arithmetic[i] = (struct CMUnitTest){
            .name = test->name, .test_func = test_set_passes_check, .initial_state = test};
    }
    int failures = cmocka_run_group_tests(names, NULL, NULL);
    failures += cmocka_run_group_tests(arithmetic, NULL, NULL);
    return failures != 0;
}
