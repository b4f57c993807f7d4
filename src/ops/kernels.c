#include "ops/kernels.h"

#include "base/text.h"

/* The best comes first. */
static const struct bpsr_kernels *const kernel_sets[] = {
#if defined(__x86_64__)
    &bpsr_kernels_avx512,
    &bpsr_kernels_avx2,
#elif defined(__aarch64__)
    &bpsr_kernels_neon,
#endif
    &bpsr_kernels_scalar,
    NULL,
};

const struct bpsr_kernels *bpsr_kernels_find(const char *name) {
    bool any = bpsr_text_same(name, "auto");
    for (const struct bpsr_kernels *const *set = kernel_sets; *set != NULL; set++)
        if ((any || bpsr_text_same(name, (*set)->name)) && (*set)->runs_here())
            return *set;
    return NULL;
}

const char *bpsr_kernels_name(const struct bpsr_kernels *kernels) {
    return kernels->name;
}

size_t bpsr_kernels_pass(const struct bpsr_kernels *kernels, const struct bpsr_pass *pass,
                         size_t count) {
    size_t done = kernels->pass(pass, 0, count);
    return done < count ? bpsr_kernels_scalar.pass(pass, done, count) : done;
}

void bpsr_kernels_rescue(const struct bpsr_kernels *kernels, const struct bpsr_rescue *rescue,
                         size_t count) {
    bpsr_kernels_scalar.rescue(rescue, kernels->rescue(rescue, 0, count), count);
}
