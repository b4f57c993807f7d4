#include "base/map.h"

#include <stdlib.h>

#define MOST_SPARSE_BUCKETS 200000

static struct bpsr_map_node **bucket(const struct bpsr_map *map, struct bpsr_id id) {
    return &map->buckets[id.low & map->mask];
}

static void chain(struct bpsr_map *map, struct bpsr_map_node *node) {
    struct bpsr_map_node **head = bucket(map, node->id);
    node->next = *head;
    *head = node;
}

static void grow(struct bpsr_map *map) {
    size_t old_count = map->mask + 1, new_count = old_count < 32 ? 64 : 2 * old_count;
    struct bpsr_map_node **old = map->buckets;
    struct bpsr_map_node **buckets = calloc(new_count, sizeof(struct bpsr_map_node *));
    if (buckets == NULL)
        return;
    map->buckets = buckets;
    map->mask = new_count - 1;
    for (size_t i = 0; i < old_count; i++) {
        for (struct bpsr_map_node *node = old[i], *next; node != NULL; node = next) {
            next = node->next;
            chain(map, node);
        }
    }
    if (old != &map->only_bucket)
        free(old);
}

void bpsr_map_init(struct bpsr_map *map) {
    *map = (struct bpsr_map){.buckets = &map->only_bucket};
}

void bpsr_map_destroy(struct bpsr_map *map, void (*release)(struct bpsr_map_node *node)) {
    for (size_t i = 0; release != NULL && i <= map->mask; i++) {
        for (struct bpsr_map_node *node = map->buckets[i], *next; node != NULL; node = next) {
            next = node->next;
            release(node);
        }
    }
    if (map->buckets != &map->only_bucket)
        free(map->buckets);
    bpsr_map_init(map);
}

struct bpsr_map_node *bpsr_map_find(const struct bpsr_map *map, struct bpsr_id id) {
    struct bpsr_map_node *node = *bucket(map, id);
    while (node != NULL && !bpsr_id_equal(node->id, id))
        node = node->next;
    return node;
}

void bpsr_map_insert(struct bpsr_map *map, struct bpsr_map_node *node) {
    /* Sparse while that is cheap, since each other node in a chain may be a cache miss. */
    if ((map->mask < MOST_SPARSE_BUCKETS ? 3 : 1) * map->count++ > map->mask)
        grow(map);
    chain(map, node);
}

void bpsr_map_remove(struct bpsr_map *map, struct bpsr_map_node *node) {
    struct bpsr_map_node **link = bucket(map, node->id);
    while (*link != node)
        link = &(*link)->next;
    *link = node->next;
    map->count--;
}
