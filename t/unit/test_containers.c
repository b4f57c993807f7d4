/* The heap, the map and the list, each against a plain array. */
#include "support.h"

#include "base/map.h"

enum {
    ITEMS = 300,
    STEPS = 30000,
};

struct item {
    struct bpsr_heap_node heap;
    struct bpsr_map_node map;
    struct bpsr_list list;
    bool present;
    int64_t key;
    uint64_t tie;
};

static struct item *smallest(struct item *items) {
    struct item *best = NULL;
    for (struct item *item = items; item < items + ITEMS; item++) {
        if (item->present && (best == NULL || item->key < best->key ||
                              (item->key == best->key && item->tie < best->tie)))
            best = item;
    }
    return best;
}

static void test_heap_gives_the_smallest_key_then_tie(void **state) {
    (void)state;
    static struct item items[ITEMS];
    static const int64_t keys[] = {INT64_MIN, -7, -1, 0, 1, 2, 3, 1000, INT64_MAX};
    struct random random = random_stream(0);
    struct bpsr_heap heap = {0};
    for (int step = 0; step < STEPS; step++) {
        struct item *item = &items[random_below(&random, ITEMS)];
        if (heap.first != NULL && random_below(&random, 5) == 0)
            item = smallest(items);
        assert_int_equal(bpsr_heap_holds(&item->heap), item->present);
        bpsr_heap_remove(&heap, &item->heap);
        item->present = !item->present;
        if (item->present) {
            item->key = keys[random_below(&random, BPSR_COUNT(keys))];
            item->tie = random_next(&random);
            bpsr_heap_insert(&heap, &item->heap, item->key, item->tie);
        }
        struct item *best = smallest(items);
        assert_ptr_equal(heap.first, best != NULL ? &best->heap : NULL);
    }
    for (struct item *best; (best = smallest(items)) != NULL; best->present = false) {
        assert_ptr_equal(heap.first, &best->heap);
        bpsr_heap_remove(&heap, &best->heap);
    }
    assert_null(heap.first);
}

/* Sorted input is the worst shape for a pairing heap, and what timers usually give it. */
static void test_heap_takes_long_sorted_runs(void **state) {
    (void)state;
    const int count = 100000;
    struct bpsr_heap_node *nodes = allocate(count * sizeof *nodes);
    for (int direction = -1; direction <= 1; direction += 2) {
        struct bpsr_heap heap = {0};
        for (int i = 0; i < count; i++)
            bpsr_heap_insert(&heap, &nodes[i], (int64_t)direction * i, 0);
        for (int i = 0; i < count; i++) {
            REQUIRE(heap.first == &nodes[direction > 0 ? i : count - 1 - i]);
            bpsr_heap_remove(&heap, heap.first);
        }
    }
    free(nodes);
}

static void mark_released(struct bpsr_map_node *node) {
    struct item *item = BPSR_CONTAINER(node, struct item, map);
    assert_true(item->present);
    item->present = false;
}

static void test_map_finds_what_it_holds(void **state) {
    (void)state;
    static struct item items[ITEMS];
    struct random random = random_stream(1);
    struct bpsr_map map;
    size_t count = 0;
    bpsr_map_init(&map);
    /* Some share their low half, and so a chain; some their high half. */
    for (uint32_t i = 0; i < ITEMS; i++)
        items[i].map.id = (struct bpsr_id){i % 3 == 0 ? 42 : random_next(&random), i / 3};
    for (int step = 0; step < STEPS; step++) {
        struct item *item = &items[random_below(&random, ITEMS)];
        assert_ptr_equal(bpsr_map_find(&map, item->map.id), item->present ? &item->map : NULL);
        item->present = !item->present;
        if (item->present)
            bpsr_map_insert(&map, &item->map);
        else
            bpsr_map_remove(&map, &item->map);
        count = item->present ? count + 1 : count - 1;
        assert_int_equal(map.count, count);
    }
    assert_true(map.mask + 1 >= count);
    bpsr_map_destroy(&map, mark_released);
    for (uint32_t i = 0; i < ITEMS; i++)
        assert_false(items[i].present);
}

static void check_order(struct bpsr_list *head, const uint32_t *order, uint32_t count,
                        struct item *items) {
    uint32_t seen = 0;
    BPSR_LIST_EACH (node, head) {
        REQUIRE(seen < count && node == &items[order[seen++]].list);
        REQUIRE(node->next->previous == node && node->previous->next == node);
    }
    assert_int_equal(seen, count);
    assert_int_equal(bpsr_list_empty(head), count == 0);
}

static void test_list_keeps_its_order(void **state) {
    (void)state;
    static struct item items[16];
    static struct bpsr_list heads[2];
    uint32_t order[BPSR_COUNT(items)] = {0}, count = 0;
    struct random random = random_stream(2);
    struct bpsr_list *head = &heads[0];
    bpsr_list_init(head);
    for (size_t i = 0; i < BPSR_COUNT(items); i++)
        bpsr_list_init(&items[i].list);
    for (int step = 0; step < STEPS; step++) {
        uint32_t index = random_below(&random, BPSR_COUNT(items)), place = 0;
        while (place < count && order[place] != index)
            place++;
        assert_int_equal(bpsr_list_empty(&items[index].list), place == count);
        if (place == 0 && count > 0)
            assert_ptr_equal(bpsr_list_pop(head), &items[index].list);
        else
            bpsr_list_remove(&items[index].list);
        if (place == count) {
            bpsr_list_append(head, &items[index].list);
            order[count++] = index;
        } else {
            memmove(&order[place], &order[place + 1], (--count - place) * sizeof *order);
        }
        struct bpsr_list *other = &heads[head == &heads[0]];
        bpsr_list_take(other, head);
        assert_null(bpsr_list_pop(head));
        head = other;
        check_order(head, order, count, items);
    }
    BPSR_LIST_EACH (node, head) {
        bpsr_list_remove(node);
    }
    assert_true(bpsr_list_empty(head));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_heap_gives_the_smallest_key_then_tie),
        cmocka_unit_test(test_heap_takes_long_sorted_runs),
        cmocka_unit_test(test_map_finds_what_it_holds),
        cmocka_unit_test(test_list_keeps_its_order),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
