/* The call that reads a compressor's text, for bindings. Any thread. */
#include "ops/compress.h"
#include "worker/api/abi.h"

int bpsr_describe_compression(const char *text, bpsr_compression_info *info) {
    struct bpsr_fault *fault = bpsr_thread_fault();
    struct bpsr_compression compression;
    if (text == NULL || !bpsr_abi_can_write(info))
        return bpsr_fail(fault, BPSR_ERR_ARGUMENT,
                         "bpsr_describe_compression needs text, and a struct that starts as "
                         "BPSR_COMPRESSION_INFO_INIT");
    int status = bpsr_compression_parse(&compression, text, "the compressor", fault);
    if (status != 0)
        return status;
    bpsr_compression_info ours = {
        .method = bpsr_method_name(compression.method),
        .feedback = (compression.flags & BPSR_COMPRESSOR_FEEDBACK) != 0,
        .unscaled = (compression.flags & BPSR_COMPRESSOR_UNSCALED) != 0,
    };
    bpsr_abi_write(info, &ours, sizeof ours);
    return 0;
}
