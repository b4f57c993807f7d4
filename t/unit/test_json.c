/* What a document keeps of odd values, and of a lack of memory. */
#include "support.h"

#include <math.h>

#include "base/json.h"

/* NULL if it can't be printed. */
static char *printed(json_t *document) {
    char *text;
    size_t length;
    FILE *out = open_memstream(&text, &length);
    bool is_printed = bpsr_json_print(out, document, 0);
    assert_int_equal(fclose(out), 0);
    if (is_printed)
        return text;
    assert_int_equal(length, 0);
    free(text);
    return NULL;
}

static json_t *odd_document(void) {
    json_t *document = json_object(), *values = json_array();
    bpsr_json_append(&values, bpsr_json_text("a\"\\\xff\x1b\xc3\xa9"));
    bpsr_json_append(&values, bpsr_json_real(NAN));
    bpsr_json_append(&values, bpsr_json_real(-INFINITY));
    bpsr_json_append(&values, bpsr_json_real(1800000000.000001));
    bpsr_json_append(&values, bpsr_json_count(INT64_MAX));
    bpsr_json_append(&values, bpsr_json_count(UINT64_MAX));
    bpsr_json_set(&document, "values", values);
    bpsr_json_set(&document, "last", json_true());
    return document;
}

#define ODD_TEXT                                                                                   \
    "{\"values\": [\"a\\\"\\\\??\xc3\xa9\", null, null, 1800000000.000001, 9223372036854775807, "  \
    "1.844674407370955e19], \"last\": true}\n"

static void test_odd_values_cost_no_document_and_no_digit(void **state) {
    (void)state;
    char *text = printed(odd_document());
    assert_string_equal(text, ODD_TEXT);
    free(text);
}

static int allocations_before_failure;

static void *malloc_that_fails_once(size_t bytes) {
    return allocations_before_failure-- == 0 ? NULL : malloc(bytes);
}

static void test_a_document_is_whole_or_missing_whichever_allocation_fails(void **state) {
    (void)state;
    char *text = NULL;
    int failures = 0;
    for (; text == NULL; failures++) {
        allocations_before_failure = failures;
        json_set_alloc_funcs(malloc_that_fails_once, free);
        json_t *document = odd_document();
        json_set_alloc_funcs(malloc, free);
        text = printed(document);
    }
    assert_true(failures > 5);
    assert_string_equal(text, ODD_TEXT);
    free(text);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_odd_values_cost_no_document_and_no_digit),
        cmocka_unit_test(test_a_document_is_whole_or_missing_whichever_allocation_fails),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
