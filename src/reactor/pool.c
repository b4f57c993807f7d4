#include "reactor/pool.h"

#include <stdbool.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/error.h"
#include "base/util.h"

/* AddressSanitizer can follow only blocks that come from malloc. */
#if defined(__SANITIZE_ADDRESS__)
#define ALWAYS_MALLOC 1
#elif defined(__has_feature)
#define ALWAYS_MALLOC __has_feature(address_sanitizer)
#else
#define ALWAYS_MALLOC 0
#endif

enum {
    SMALLEST_SHIFT = 6,
    SLAB_BYTES = 1 << (SMALLEST_SHIFT + BPSR_POOL_CLASSES - 1),
};

struct bpsr_slab {
    struct bpsr_slab *next;
    void *memory;
};

static bool pooled(size_t bytes) {
    return !ALWAYS_MALLOC && bytes <= SLAB_BYTES;
}

static int class_of(size_t bytes) {
    return bytes <= 1 << SMALLEST_SHIFT ? 0 : 64 - __builtin_clzll(bytes - 1) - SMALLEST_SHIFT;
}

static bool add_slab(struct bpsr_pool *pool, struct bpsr_pool_class *class) {
    struct bpsr_slab *slab = malloc(sizeof *slab);
    if (slab == NULL)
        return false;
    slab->memory =
        mmap(NULL, SLAB_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (slab->memory == MAP_FAILED) {
        free(slab);
        return false;
    }
    /* Otherwise the kernel may back neighbouring slabs, barely used, with a huge page, which makes
     * nothing faster. */
    madvise(slab->memory, SLAB_BYTES, MADV_NOHUGEPAGE);
    slab->next = pool->slabs;
    pool->slabs = slab;
    pool->mapped_bytes += SLAB_BYTES;
    class->fresh = slab->memory;
    class->fresh_end = class->fresh + SLAB_BYTES;
    return true;
}

static void *take_block(struct bpsr_pool *pool, int index) {
    struct bpsr_pool_class *class = &pool->classes[index];
    size_t bytes = (size_t)1 << (index + SMALLEST_SHIFT);
    void *block = class->free;
    if (block != NULL) {
        class->free = *(void **)block;
        if (class->free != NULL && bytes <= BPSR_KIB)
            bpsr_prefetch(class->free, bytes);
    } else if (class->fresh != class->fresh_end || add_slab(pool, class)) {
        block = class->fresh;
        class->fresh += bytes;
    } else if (pool->may_use_reserve && bytes <= sizeof pool->reserve - pool->reserve_used_bytes) {
        block = pool->reserve + pool->reserve_used_bytes;
        pool->reserve_used_bytes += bytes;
    }
    return block;
}

void *bpsr_pool_get(struct bpsr_pool *pool, size_t bytes) {
    void *block = pooled(bytes) ? take_block(pool, class_of(bytes)) : malloc(bytes + (bytes == 0));
    pool->blocks_lent += block != NULL;
    return block;
}

void bpsr_pool_put(struct bpsr_pool *pool, void *block, size_t bytes) {
    pool->blocks_lent--;
    if (!pooled(bytes)) {
        free(block);
        return;
    }
    struct bpsr_pool_class *class = &pool->classes[class_of(bytes)];
    *(void **)block = class->free;
    class->free = block;
}

void bpsr_pool_destroy(struct bpsr_pool *pool) {
    BPSR_ASSERT(pool->blocks_lent == 0);
    for (struct bpsr_slab *slab = pool->slabs, *next; slab != NULL; slab = next) {
        next = slab->next;
        munmap(slab->memory, SLAB_BYTES);
        free(slab);
    }
    *pool = (struct bpsr_pool){0};
}
