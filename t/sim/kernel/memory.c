/* Heap blocks and mappings. Each has an owner, so that a leak shows and a crash leaves nothing. */
#include "internal.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "reactor/arena.h"

enum {
    JUNK = 0xa5,
    MOST_JUNK_BYTES = 1024,
    FEWEST_ENTRIES = 64,
};

/* ---- The ledger: a hash table, by address, with linear probing ---- */

static struct entry {
    void *memory;
    struct sim_process *owner; /* NULL: the simulator. */
    size_t bytes;
    bool is_mapping;
    void (*destroy)(void *object); /* In place of free. */
} * entries;

static size_t entry_capacity, entry_count;

static size_t home_of(const void *memory) {
    return (size_t)((uintptr_t)memory * UINT64_C(0x9e3779b97f4a7c15) >> 32) & (entry_capacity - 1);
}

/* The entry of memory, or the empty one where it would go. */
static struct entry *find_entry(const void *memory) {
    size_t index = home_of(memory);
    while (entries[index].memory != NULL && entries[index].memory != memory)
        index = (index + 1) & (entry_capacity - 1);
    return &entries[index];
}

static void grow_ledger(void) {
    struct entry *old = entries;
    size_t old_capacity = entry_capacity;
    entry_capacity = old_capacity > 0 ? 2 * old_capacity : FEWEST_ENTRIES;
    if ((entries = calloc(entry_capacity, sizeof *entries)) == NULL)
        sim_fail("the simulator ran out of memory");
    for (size_t i = 0; i < old_capacity; i++) {
        if (old[i].memory != NULL)
            *find_entry(old[i].memory) = old[i];
    }
    free(old);
}

static void account(const struct entry *entry, int64_t sign) {
    struct sim_process *owner = entry->owner;
    if (owner == NULL)
        return;
    *(entry->is_mapping ? &owner->mappings : &owner->blocks) += sign;
    owner->held_bytes += entry->is_mapping ? 0 : sign * (int64_t)entry->bytes;
    owner->most_held_bytes = bpsr_max(owner->most_held_bytes, owner->held_bytes);
}

static void *remember(struct entry entry) {
    if (entry.memory == NULL || entry.memory == MAP_FAILED)
        sim_fail("the simulator has no memory for %zu bytes", entry.bytes);
    if (2 * ++entry_count > entry_capacity)
        grow_ledger();
    *find_entry(entry.memory) = entry;
    account(&entry, 1);
    return entry.memory;
}

/* False for memory that the ledger never held, such as what the C library allocated. */
bool memory_forget(const void *memory) {
    struct entry *hole = entry_capacity > 0 ? find_entry(memory) : NULL;
    if (hole == NULL || hole->memory == NULL)
        return false;
    account(hole, -1);
    entry_count--;
    size_t mask = entry_capacity - 1, gap = (size_t)(hole - entries);
    for (size_t i = (gap + 1) & mask; entries[i].memory != NULL; i = (i + 1) & mask) {
        if (((i - home_of(entries[i].memory)) & mask) >= ((i - gap) & mask)) {
            entries[gap] = entries[i];
            gap = i;
        }
    }
    entries[gap].memory = NULL;
    return true;
}

size_t memory_example(const struct sim_process *process) {
    size_t largest = 0;
    for (size_t i = 0; i < entry_capacity; i++) {
        if (entries[i].memory != NULL && entries[i].owner == process && !entries[i].is_mapping)
            largest = entries[i].bytes > largest ? entries[i].bytes : largest;
    }
    return largest;
}

/* ---- The heap ---- */

void *sim_allocate(size_t bytes) {
    return remember((struct entry){.memory = calloc(1, bytes + (bytes == 0)), .bytes = bytes});
}

void sim_free(void *memory) {
    memory_forget(memory);
    free(memory);
}

bool memory_is_refused(void) {
    struct sim_process *process = sim_current_process();
    thread_maybe_yield();
    if (process == NULL || !shortage_strikes(&process->memory_shortage))
        return false;
    sim_say("is refused memory");
    errno = ENOMEM;
    return true;
}

static void *lend(void *memory, size_t bytes) {
    return remember((struct entry){memory, sim_current_process(), bytes, false, NULL});
}

void *memory_lend_object(void *object, void (*destroy)(void *object)) {
    return remember((struct entry){object, sim_current_process(), 0, false, destroy});
}

/* Junk makes a read of what was never written do the same in every run. */
static void *lend_junk(void *memory, size_t bytes) {
    return memset(lend(memory, bytes), JUNK, bytes < MOST_JUNK_BYTES ? bytes : MOST_JUNK_BYTES);
}

LIBC(void *, malloc, (size_t bytes)) {
    return memory_is_refused() ? NULL : lend_junk(malloc(bytes), bytes);
}

LIBC(void *, aligned_alloc, (size_t alignment, size_t bytes)) {
    return memory_is_refused() ? NULL : lend_junk(aligned_alloc(alignment, bytes), bytes);
}

LIBC(void *, calloc, (size_t count, size_t bytes)) {
    return memory_is_refused() ? NULL : lend(calloc(count, bytes), count * bytes);
}

LIBC(void *, realloc, (void *memory, size_t bytes)) {
    if (memory_is_refused())
        return NULL;
    memory_forget(memory);
    return lend(realloc(memory, bytes), bytes);
}

LIBC(char *, strdup, (const char *text)) {
    return memory_is_refused() ? NULL : lend(strdup(text), strlen(text) + 1);
}

LIBC(void, free, (void *memory)) {
    sim_free(memory);
}

/* ---- Shared memory ---- */

/* Real memory, mapped once for its writers and once for all its readers. Mapping it and touching
 * its pages would be most of a run's time, so later runs take an arena over as it is. */
struct region {
    struct region *next;
    size_t bytes;
    void *writable, *readable;
    bool taken;
};

static struct region *regions;

struct memfd {
    struct sim_file file;
    struct region *region;
    int seals;
};

static const struct sim_file_type memfd_type = {.name = "memfd"};

static struct region *take_region(size_t bytes) {
    struct region *region = regions;
    while (region != NULL && (region->taken || region->bytes != bytes))
        region = region->next;
    if (region == NULL) {
        int fd = memfd_create("sim", MFD_CLOEXEC);
        if (fd < 0 || ftruncate(fd, (off_t)bytes) != 0 || (region = malloc(sizeof *region)) == NULL)
            sim_fail("the simulator can't make shared memory: %s", bpsr_errno_text(errno));
        *region = (struct region){regions, bytes,
                                  mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0),
                                  mmap(NULL, bytes, PROT_READ, MAP_SHARED, fd, 0), false};
        if (region->writable == MAP_FAILED || region->readable == MAP_FAILED)
            sim_fail("the simulator can't map shared memory: %s", bpsr_errno_text(errno));
        close(fd);
        regions = region;
    }
    if (bytes != bpsr_block_offset(BPSR_ARENA_BLOCKS))
        madvise(region->writable, bytes, MADV_REMOVE);
    region->taken = true;
    return region;
}

LIBC(int, memfd_create, (const char *name, unsigned flags)) {
    (void)name;
    (void)flags;
    return file_install(file_new(&memfd_type, sizeof(struct memfd)));
}

LIBC(int, ftruncate, (int fd, off_t bytes)) {
    struct memfd *memfd = file_find(fd, &memfd_type);
    memfd->region = take_region((size_t)bytes);
    return 0;
}

LIBC(int, fstat, (int fd, struct stat *status)) {
    const struct memfd *memfd = file_find(fd, &memfd_type);
    *status = (struct stat){.st_size = memfd->region != NULL ? (off_t)memfd->region->bytes : 0};
    return 0;
}

LIBC(int, fcntl, (int fd, int command, ...)) {
    struct memfd *memfd = file_find(fd, &memfd_type);
    if (command == F_GET_SEALS)
        return memfd->seals;
    if (command != F_ADD_SEALS)
        sim_fail("the simulator has no fcntl command %d", command);
    va_list arguments;
    va_start(arguments, command);
    memfd->seals |= va_arg(arguments, int);
    va_end(arguments);
    return 0;
}

/* ---- Mappings ---- */

LIBC(void *, mmap, (void *hint, size_t bytes, int protection, int flags, int fd, off_t offset)) {
    if (memory_is_refused())
        return MAP_FAILED;
    if (flags & MAP_ANONYMOUS)
        return remember((struct entry){mmap(hint, bytes, protection, flags, -1, 0),
                                       sim_current_process(), bytes, true, NULL});
    const struct memfd *memfd = file_find(fd, &memfd_type);
    sim_current_process()->mappings++;
    return (char *)(protection & PROT_WRITE ? memfd->region->writable : memfd->region->readable) +
           offset;
}

LIBC(int, munmap, (void *memory, size_t bytes)) {
    if (memory_forget(memory))
        return munmap(memory, bytes);
    sim_current_process()->mappings--;
    return 0;
}

LIBC(int, madvise, (void *memory, size_t bytes, int advice)) {
    (void)memory;
    (void)bytes;
    (void)advice;
    return 0;
}

void memory_sweep(void) {
    for (size_t i = 0; i < entry_capacity; i++) {
        if (entries[i].memory != NULL && entries[i].is_mapping)
            munmap(entries[i].memory, entries[i].bytes);
        else if (entries[i].memory != NULL)
            (entries[i].destroy != NULL ? entries[i].destroy : free)(entries[i].memory);
    }
    free(entries);
    entries = NULL;
    entry_capacity = entry_count = 0;
    for (struct region *region = regions; region != NULL; region = region->next)
        region->taken = false;
}
