#ifdef BPSR_HAS_NCCL

#include "cuda/imports.h"

#include <dlfcn.h>
#include <link.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct object {
    const struct link_map *map;
    uintptr_t page_bytes;
    uintptr_t sealed_start, sealed_end; /* The pages that the loader made read-only after it. */
};

static void *pointer_to(uintptr_t address) {
    return (void *)address; /* NOLINT(performance-no-int-to-ptr): ELF gives numbers. */
}

static int find_sealed_pages(struct dl_phdr_info *info, size_t size, void *argument) {
    struct object *object = argument;
    (void)size;
    for (size_t i = 0; info->dlpi_addr == object->map->l_addr && i < info->dlpi_phnum; i++) {
        const Elf64_Phdr *segment = &info->dlpi_phdr[i];
        uintptr_t start = info->dlpi_addr + segment->p_vaddr;
        if (segment->p_type == PT_GNU_RELRO) {
            object->sealed_start = start & -object->page_bytes;
            object->sealed_end = (start + segment->p_memsz) & -object->page_bytes;
        }
    }
    return 0;
}

/* 0 if the object has no such entry. */
static uintptr_t dynamic_value(const struct object *object, int64_t tag) {
    const Elf64_Dyn *entry = object->map->l_ld;
    while (entry->d_tag != DT_NULL && entry->d_tag != tag)
        entry++;
    return entry->d_tag == tag ? entry->d_un.d_val : 0;
}

/* Some loaders leave these as offsets. */
static const void *dynamic_table(const struct object *object, int64_t tag) {
    uintptr_t value = dynamic_value(object, tag), base = object->map->l_addr;
    return pointer_to(value < base ? base + value : value);
}

static bool store(const struct object *object, uintptr_t slot, void (*function)(void)) {
    void *page = pointer_to(slot & -object->page_bytes);
    bool is_sealed = slot >= object->sealed_start && slot < object->sealed_end;
    if (is_sealed && mprotect(page, object->page_bytes, PROT_READ | PROT_WRITE) != 0)
        return false;
    atomic_store((_Atomic uintptr_t *)pointer_to(slot), (uintptr_t)function);
    if (is_sealed)
        mprotect(page, object->page_bytes, PROT_READ);
    return true;
}

bool bpsr_imports_replace(void *library, const char *name, void (*replacement)(void)) {
    static const int64_t tables[][2] = {{DT_RELA, DT_RELASZ}, {DT_JMPREL, DT_PLTRELSZ}};
    struct object object = {.page_bytes = (uintptr_t)sysconf(_SC_PAGESIZE)};
    if (dlinfo(library, RTLD_DI_LINKMAP, (void *)&object.map) != 0)
        return false;
    dl_iterate_phdr(find_sealed_pages, &object);
    const Elf64_Sym *symbols = dynamic_table(&object, DT_SYMTAB);
    const char *names = dynamic_table(&object, DT_STRTAB);
    bool replaced = false;
    for (size_t table = 0; table < 2; table++) {
        const Elf64_Rela *each = dynamic_table(&object, tables[table][0]);
        for (size_t left = dynamic_value(&object, tables[table][1]) / sizeof *each; left > 0;
             left--, each++) {
            if (strcmp(names + symbols[ELF64_R_SYM(each->r_info)].st_name, name) != 0)
                continue;
            if (!store(&object, object.map->l_addr + each->r_offset, replacement))
                return false;
            replaced = true;
        }
    }
    return replaced;
}

#endif
