/* The interface of release 0.1, as programs have compiled it. test_install.py builds this against
 * the installed header and library. A release adds to it, and nothing in it may change. */
#include <bpsr.h>

#define VALUE(name, value) _Static_assert((name) == (value), #name)
/* The offsets are those of a 64-bit machine. */
#define FIELD(type, name, kind, offset)                                                            \
    _Static_assert(__builtin_types_compatible_p(__typeof__(((type *)0)->name), kind) &&            \
                       (sizeof(void *) != 8 || offsetof(type, name) == (offset)),                  \
                   #name)
#define CALL(name, ...) __typeof__(__VA_ARGS__) *const released_##name = name

VALUE(BPSR_OK, 0);
VALUE(BPSR_PENDING, -1);
VALUE(BPSR_ERR_ARGUMENT, -2);
VALUE(BPSR_ERR_CONFIG, -3);
VALUE(BPSR_ERR_MISMATCH, -4);
VALUE(BPSR_ERR_LEFT, -5);
VALUE(BPSR_ERR_PEER, -6);
VALUE(BPSR_ERR_TIMEOUT, -7);
VALUE(BPSR_ERR_CANCELLED, -8);
VALUE(BPSR_ERR_RESOURCE, -9);
VALUE(BPSR_ERR_PROTOCOL, -10);
VALUE(BPSR_ERR_UNSUPPORTED, -11);
VALUE(BPSR_ERR_DEVICE, -12);
VALUE(BPSR_ERR_REGROUP, -13);
VALUE(BPSR_FLOAT16, 1);
VALUE(BPSR_BFLOAT16, 2);
VALUE(BPSR_FLOAT32, 3);
VALUE(BPSR_FLOAT64, 4);
VALUE(BPSR_INT8, 5);
VALUE(BPSR_UINT8, 6);
VALUE(BPSR_INT16, 7);
VALUE(BPSR_INT32, 8);
VALUE(BPSR_INT64, 9);
VALUE(BPSR_BOOL, 10);
VALUE(BPSR_SUM, 1);
VALUE(BPSR_AVG, 2);
VALUE(BPSR_MIN, 3);
VALUE(BPSR_MAX, 4);
VALUE(BPSR_PROD, 5);
VALUE(BPSR_BAND, 6);
VALUE(BPSR_BOR, 7);
VALUE(BPSR_BXOR, 8);
VALUE(BPSR_MEMORY_HOST, 0);
VALUE(BPSR_MEMORY_CUDA, 1);
VALUE(BPSR_NO_STEP, -1);
VALUE(BPSR_ANY_SOURCE, -1);

FIELD(bpsr_compression_info, struct_size, size_t, 0);
FIELD(bpsr_compression_info, method, const char *, 8);
FIELD(bpsr_compression_info, feedback, int32_t, 16);
FIELD(bpsr_compression_info, unscaled, int32_t, 20);

FIELD(bpsr_config, struct_size, size_t, 0);
FIELD(bpsr_config, rank, int32_t, 8);
FIELD(bpsr_config, size, int32_t, 12);
FIELD(bpsr_config, address, const char *, 16);
FIELD(bpsr_config, token, const char *, 24);
FIELD(bpsr_config, settings, const char *const *, 32);
FIELD(bpsr_config, external_scheduler, int32_t, 40);
FIELD(bpsr_config, ignore_environment, int32_t, 44);

FIELD(bpsr_info, struct_size, size_t, 0);
FIELD(bpsr_info, machines, int32_t, 8);
FIELD(bpsr_info, servers, int32_t, 12);
FIELD(bpsr_info, embedded_servers, int32_t, 16);
FIELD(bpsr_info, reactors, int32_t, 20);
FIELD(bpsr_info, io, const char *, 24);
FIELD(bpsr_info, operations, uint64_t, 32);
FIELD(bpsr_info, operation_bytes, uint64_t, 40);
FIELD(bpsr_info, asynchronous, int32_t, 48);
FIELD(bpsr_info, epoch, uint32_t, 52);

FIELD(bpsr_generation, struct_size, size_t, 0);
FIELD(bpsr_generation, step, int64_t, 8);
FIELD(bpsr_generation, number, int32_t, 16);
FIELD(bpsr_generation, holder, int32_t, 20);
FIELD(bpsr_generation, behind, int32_t, 24);
FIELD(bpsr_generation, newcomers, int32_t, 28);

FIELD(bpsr_options, struct_size, size_t, 0);
FIELD(bpsr_options, name, const char *, 8);
FIELD(bpsr_options, priority, int32_t, 16);
FIELD(bpsr_options, gradient, int32_t, 20);
FIELD(bpsr_options, group, bpsr_group *, 24);
FIELD(bpsr_options, user, void *, 32);
FIELD(bpsr_options, queue, bpsr_queue *, 40);
FIELD(bpsr_options, layout, uint64_t, 48);
FIELD(bpsr_options, timeout_ms, uint32_t, 56);
FIELD(bpsr_options, memory, int32_t, 60);
FIELD(bpsr_options, stream, void *, 64);
FIELD(bpsr_options, compression, const char *, 72);
FIELD(bpsr_options, momentum, float, 80);
FIELD(bpsr_options, learning_rate, float, 84);
FIELD(bpsr_options, loss_scale, float, 88);
FIELD(bpsr_options, staleness, uint32_t, 92);

CALL(bpsr_error, const char *(void));
CALL(bpsr_status_name, const char *(int));
CALL(bpsr_type_name, const char *(bpsr_type));
CALL(bpsr_rule_name, const char *(bpsr_rule));
CALL(bpsr_type_size, size_t(bpsr_type));
CALL(bpsr_version, const char *(void));
CALL(bpsr_built_with, int(const char *));
CALL(bpsr_describe_compression, int(const char *, bpsr_compression_info *));
CALL(bpsr_init, int(bpsr_job **, const bpsr_config *));
CALL(bpsr_init_start, int(bpsr_job **, const bpsr_config *));
CALL(bpsr_init_wait, int(bpsr_job *, int));
CALL(bpsr_shutdown, int(bpsr_job *));
CALL(bpsr_abort, int(bpsr_job *, const char *));
CALL(bpsr_rank, int(const bpsr_job *));
CALL(bpsr_size, int(const bpsr_job *));
CALL(bpsr_local_rank, int(const bpsr_job *));
CALL(bpsr_local_size, int(const bpsr_job *));
CALL(bpsr_get_info, int(const bpsr_job *, bpsr_info *));
CALL(bpsr_take_speed, int(bpsr_job *, int64_t *, uint64_t *));
CALL(bpsr_regroup, int(bpsr_job **, int64_t));
CALL(bpsr_regroup_start, int(bpsr_job *, int64_t, bpsr_job **));
CALL(bpsr_admit, int(bpsr_job *));
CALL(bpsr_drop_out, int(bpsr_job *, const char *));
CALL(bpsr_get_generation, int(const bpsr_job *, bpsr_generation *));
CALL(bpsr_group_create, int(bpsr_job *, const int *, int, const char *, bpsr_group **));
CALL(bpsr_group_rank, int(const bpsr_group *));
CALL(bpsr_group_size, int(const bpsr_group *));
CALL(bpsr_group_destroy, void(bpsr_group *));
CALL(bpsr_push_pull, int(bpsr_job *, const void *, void *, size_t, bpsr_type, bpsr_rule,
                         const bpsr_options *, bpsr_op **));
CALL(bpsr_broadcast,
     int(bpsr_job *, void *, size_t, bpsr_type, int, const bpsr_options *, bpsr_op **));
CALL(bpsr_barrier, int(bpsr_job *, const bpsr_options *, bpsr_op **));
CALL(bpsr_reduce, int(bpsr_job *, const void *, void *, size_t, bpsr_type, bpsr_rule, int,
                      const bpsr_options *, bpsr_op **));
CALL(bpsr_all_gather, int(bpsr_job *, const void *, void *, size_t, const size_t *, bpsr_type,
                          const bpsr_options *, bpsr_op **));
CALL(bpsr_reduce_scatter, int(bpsr_job *, const void *, void *, size_t, const size_t *, bpsr_type,
                              bpsr_rule, const bpsr_options *, bpsr_op **));
CALL(bpsr_gather, int(bpsr_job *, const void *, void *, size_t, const size_t *, bpsr_type, int,
                      const bpsr_options *, bpsr_op **));
CALL(bpsr_scatter, int(bpsr_job *, const void *, void *, size_t, const size_t *, bpsr_type, int,
                       const bpsr_options *, bpsr_op **));
CALL(bpsr_all_to_all, int(bpsr_job *, const void *, void *, size_t, const size_t *, const size_t *,
                          bpsr_type, const bpsr_options *, bpsr_op **));
CALL(bpsr_send, int(bpsr_job *, const void *, size_t, bpsr_type, int, int64_t, const bpsr_options *,
                    bpsr_op **));
CALL(bpsr_receive,
     int(bpsr_job *, void *, size_t, bpsr_type, int, int64_t, const bpsr_options *, bpsr_op **));
CALL(bpsr_join, int(bpsr_job *, const bpsr_options *, bpsr_op **));
CALL(bpsr_share_weights,
     int(bpsr_job *, void *, size_t, bpsr_type, const bpsr_options *, bpsr_op **));
CALL(bpsr_update_weights,
     int(bpsr_job *, const void *, void *, size_t, bpsr_type, const bpsr_options *, bpsr_op **));
CALL(bpsr_wait, int(bpsr_op *));
CALL(bpsr_test, int(bpsr_op *));
CALL(bpsr_wait_for, int(bpsr_op *, int));
CALL(bpsr_stream_wait, int(bpsr_op *, void *));
CALL(bpsr_op_user, void *(const bpsr_op *));
CALL(bpsr_op_peer, int(bpsr_op *));
CALL(bpsr_queue_create, int(bpsr_queue **));
CALL(bpsr_queue_fd, int(const bpsr_queue *));
CALL(bpsr_queue_reap, int(bpsr_queue *, bpsr_op **, int, int));
CALL(bpsr_queue_destroy, void(bpsr_queue *));

int main(void) {
    return released_bpsr_type_size(BPSR_FLOAT32) != 4;
}
