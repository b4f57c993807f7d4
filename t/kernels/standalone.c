/* Runs the checks without cmocka, on the set that "auto" picks. The argument names that set. */
#include <stdio.h>
#include <string.h>

#include "checks.h"

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: %s EXPECTED-KERNEL-SET\n", argv[0]);
        return 2;
    }
    const struct bpsr_kernels *kernels = bpsr_kernels_find("auto");
    if (strcmp(bpsr_kernels_name(kernels), argv[1]) != 0) {
        fprintf(stderr, "\"auto\" picked %s, not %s\n", bpsr_kernels_name(kernels), argv[1]);
        return 1;
    }
    int status = 0;
    for (size_t i = 0; i < CHECK_COUNT; i++) {
        bool passed = checks[i].passes(kernels);
        printf("%s: %s: %s\n", passed ? "PASS" : "FAIL", argv[1], checks[i].name);
        status |= !passed;
    }
    return status;
}
