#include "support.h"

enum {
    BLOCKS = 64,
    STEPS = 1500,
};

struct block {
    uint8_t *bytes;
    size_t length;
};

/* Around the powers of two, where a wrong class would show, and past the largest. */
static size_t random_length(struct random *random) {
    uint32_t shift = random_below(random, random_below(random, 8) == 0 ? 22 : 14);
    return ((size_t)1 << shift) + random_below(random, 3) - 1;
}

static void give_back(struct bpsr_pool *pool, struct block *block, uint8_t mark) {
    REQUIRE(block->length == 0 || (block->bytes[0] == mark &&
                                   memcmp(block->bytes, block->bytes + 1, block->length - 1) == 0));
    bpsr_pool_put(pool, block->bytes, block->length);
    block->bytes = NULL;
}

static void churn(struct bpsr_pool *pool) {
    struct block blocks[BLOCKS] = {{0}};
    struct random random = random_stream(0);
    size_t lent = 0;
    for (int step = 0; step < STEPS; step++) {
        uint8_t mark = (uint8_t)random_below(&random, BLOCKS);
        struct block *block = &blocks[mark];
        if (block->bytes != NULL) {
            give_back(pool, block, mark);
            lent--;
        } else {
            block->length = random_length(&random);
            block->bytes = bpsr_pool_get(pool, block->length);
            REQUIRE(block->bytes != NULL);
            REQUIRE(block->length < 16 || (uintptr_t)block->bytes % 16 == 0);
            memset(block->bytes, mark, block->length);
            lent++;
        }
        assert_int_equal(pool->blocks_lent, lent);
    }
    for (int mark = 0; mark < BLOCKS; mark++) {
        if (blocks[mark].bytes != NULL)
            give_back(pool, &blocks[mark], (uint8_t)mark);
    }
    assert_int_equal(pool->blocks_lent, 0);
}

static void test_blocks_never_overlap_and_a_steady_state_maps_nothing(void **state) {
    (void)state;
    struct bpsr_pool pool = {0};
    churn(&pool);
    size_t mapped_bytes = pool.mapped_bytes;
    churn(&pool);
    assert_int_equal(pool.mapped_bytes, mapped_bytes);
    bpsr_pool_destroy(&pool);
    assert_int_equal(pool.mapped_bytes, 0);
}

static void test_one_class_spans_several_slabs(void **state) {
    (void)state;
    struct bpsr_pool pool = {0};
    struct block blocks[BLOCKS];
    for (int mark = 0; mark < BLOCKS; mark++) {
        blocks[mark] = (struct block){bpsr_pool_get(&pool, 65536), 65536};
        memset(blocks[mark].bytes, mark, 65536);
    }
    assert_true(pool.mapped_bytes <= (size_t)BLOCKS * 65536);
    for (int mark = 0; mark < BLOCKS; mark++)
        give_back(&pool, &blocks[mark], (uint8_t)mark);
    bpsr_pool_destroy(&pool);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_blocks_never_overlap_and_a_steady_state_maps_nothing),
        cmocka_unit_test(test_one_class_spans_several_slabs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
