/* In any build and on any machine, host memory that is said to be CUDA's is refused with the
 * reason, and the job goes on. */
#include <stdio.h>
#include <string.h>

#include "bpsr.h"

static int fail(const char *what) {
    fprintf(stderr, "%s: %s\n", what, bpsr_error());
    return 1;
}

int main(void) {
    bpsr_job *job;
    bpsr_op *op;
    float in = 3, out = 0;
    if (bpsr_init(&job, BPSR_CONFIG(.size = 1, .ignore_environment = 1)) != 0)
        return fail("can't join");
    int status = bpsr_push_pull(job, &in, &out, 1, BPSR_FLOAT32, BPSR_SUM,
                                BPSR_OPTIONS(.memory = BPSR_MEMORY_CUDA), &op);
    const char *reason = !bpsr_built_with("cuda")         ? "this build has no CUDA support"
                         : status == BPSR_ERR_UNSUPPORTED ? "NVIDIA's driver"
                         : status == BPSR_ERR_DEVICE      ? "cuInit failed"
                                                          : "not on a GPU";
    if (status == 0 || op != NULL || strstr(bpsr_error(), reason) == NULL)
        return fail("the refusal is wrong");
    if (bpsr_push_pull(job, &in, &out, 1, BPSR_FLOAT32, BPSR_SUM, NULL, &op) != 0 ||
        bpsr_wait(op) != 0 || out != in || bpsr_shutdown(job) != 0)
        return fail("the job didn't go on");
    return bpsr_built_with("rocm") || bpsr_built_with(NULL);
}
