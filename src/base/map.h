/* An intrusive hash table keyed by bpsr_id, for one thread. Inserting never fails: without the
 * memory to grow, chains just get longer. A map must not be moved. */
#ifndef BPSR_BASE_MAP_H
#define BPSR_BASE_MAP_H

#include "base/id.h"

struct bpsr_map_node {
    struct bpsr_id id;
    struct bpsr_map_node *next;
};

struct bpsr_map {
    struct bpsr_map_node **buckets;
    struct bpsr_map_node *only_bucket; /* Serves until the first growth. */
    size_t mask, count;
};

void bpsr_map_init(struct bpsr_map *map);

/* Frees the table, and hands each node to release unless that is NULL. */
void bpsr_map_destroy(struct bpsr_map *map, void (*release)(struct bpsr_map_node *node));

struct bpsr_map_node *bpsr_map_find(const struct bpsr_map *map, struct bpsr_id id);

/* node->id must be set, and not in the map. */
void bpsr_map_insert(struct bpsr_map *map, struct bpsr_map_node *node);
void bpsr_map_remove(struct bpsr_map *map, struct bpsr_map_node *node);

#endif
