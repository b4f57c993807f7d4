/* NCCL's double: what its kernels do. With DOUBLE_WRONG_SUM set, one element of each sum is wrong.
 */
#include "kernel.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "../numbers.h"

#define POLL_MS 5
#define PATIENCE_MS 30000
#define NCCL_BFLOAT16 ((ncclDataType_t)9) /* Older headers name it only for C++. */

atomic_int kernels_in_process;

size_t element_bytes(ncclDataType_t type) {
    static const size_t sizes[] = {
        [ncclInt8] = 1,    [ncclUint8] = 1,     [ncclInt32] = 4,   [ncclInt64] = 8,
        [ncclFloat16] = 2, [NCCL_BFLOAT16] = 2, [ncclFloat32] = 4, [ncclFloat64] = 8};
    if ((size_t)type >= sizeof sizes / sizeof *sizes || sizes[type] == 0)
        double_breach("NCCL's type %d is not modelled", (int)type);
    return sizes[type];
}

bpsr_type float_type(ncclDataType_t type) {
    return type == ncclFloat16     ? BPSR_FLOAT16
           : type == NCCL_BFLOAT16 ? BPSR_BFLOAT16
           : type == ncclFloat32   ? BPSR_FLOAT32
           : type == ncclFloat64   ? BPSR_FLOAT64
                                   : 0;
}

/* ---- Arithmetic, which rounds at every step ---- */

static int64_t load_integer(const char *elements, size_t index, ncclDataType_t type) {
    size_t bytes = element_bytes(type);
    int spare = 64 - 8 * (int)bytes;
    uint64_t bits = 0;
    memcpy(&bits, elements + index * bytes, bytes);
    return type == ncclUint8 ? (int64_t)bits : (int64_t)(bits << spare) >> spare;
}

static void scale(const struct signature *signature, char *elements) {
    bpsr_type type = float_type(signature->type);
    if (signature->factor != 1 && type == 0)
        double_breach("an average of integers is not modelled");
    for (size_t i = 0; signature->factor != 1 && i < signature->count; i++)
        store_float(elements, i, type, load_float(elements, i, type) * signature->factor);
}

static void combine(const struct signature *signature, char *total, const char *part) {
    bpsr_type type = float_type(signature->type);
    ncclRedOp_t rule = signature->rule;
    size_t bytes = element_bytes(signature->type);
    for (size_t i = 0; type != 0 && i < signature->count; i++) {
        double a = load_float(total, i, type), b = load_float(part, i, type);
        store_float(total, i, type,
                    rule == ncclMin    ? fmin(a, b)
                    : rule == ncclMax  ? fmax(a, b)
                    : rule == ncclProd ? a * b
                                       : a + b);
    }
    for (size_t i = 0; type == 0 && i < signature->count; i++) {
        int64_t a = load_integer(total, i, signature->type),
                b = load_integer(part, i, signature->type);
        uint64_t result = rule == ncclMin    ? (uint64_t)(a < b ? a : b)
                          : rule == ncclMax  ? (uint64_t)(a > b ? a : b)
                          : rule == ncclProd ? (uint64_t)a * (uint64_t)b
                                             : (uint64_t)a + (uint64_t)b;
        memcpy(total + i * bytes, &result, bytes);
    }
}

/* ---- Moving bytes. Each is false once the communicator has been aborted. ---- */

static bool keep_waiting(ncclComm_t comm, int *waited_ms) {
    if ((*waited_ms += POLL_MS) > PATIENCE_MS)
        double_breach("rank %d's NCCL kernel is stuck: no peer matches it, and nobody aborts it",
                      comm->rank);
    return !comm->is_aborted;
}

static bool move(ncclComm_t comm, int peer, char *bytes, size_t length, bool sends) {
    struct pollfd ready = {.fd = comm->peers[peer], .events = sends ? POLLOUT : POLLIN};
    for (int waited_ms = 0; length > 0;) {
        ssize_t moved = sends ? send(ready.fd, bytes, length, MSG_DONTWAIT | MSG_NOSIGNAL)
                              : recv(ready.fd, bytes, length, MSG_DONTWAIT);
        if (moved > 0) {
            bytes += moved;
            length -= (size_t)moved;
        } else if (poll(&ready, 1, POLL_MS) == 0 || (ready.revents & (POLLHUP | POLLERR))) {
            if (ready.revents != 0)
                usleep(POLL_MS * 1000);
            if (!keep_waiting(comm, &waited_ms))
                return false;
        }
    }
    return true;
}

static bool agree(struct kernel *kernel) {
    ncclComm_t comm = kernel->comm;
    struct signature *ours = &kernel->signature, theirs;
    for (int sends = 1; sends >= 0; sends--) {
        for (int peer = 0; peer < comm->size; peer++) {
            if (peer == comm->rank || (ours->verb == MESSAGE && peer != kernel->peer))
                continue;
            if (!move(comm, peer, (char *)(sends ? ours : &theirs), sizeof theirs, sends))
                return false;
            if (!sends && (ours->verb != theirs.verb || ours->root != theirs.root ||
                           ours->count != theirs.count || ours->type != theirs.type ||
                           ours->rule != theirs.rule || ours->factor != theirs.factor))
                double_breach("NCCL's order differs: rank %d is at verb %d of %zu elements, but "
                              "rank %d at verb %d of %zu",
                              comm->rank, (int)ours->verb, ours->count, peer, (int)theirs.verb,
                              theirs.count);
        }
    }
    return true;
}

/* Round the ring, ending at root, which is not the order of bpsr's own sums. */
static bool reduce(const struct kernel *kernel, int root, const char *in, char *out) {
    ncclComm_t comm = kernel->comm;
    size_t bytes = kernel->signature.count * element_bytes(kernel->signature.type);
    char *own = malloc(bytes + 1), *earlier = malloc(bytes + 1);
    int before = (comm->rank + comm->size - 1) % comm->size;
    bool is_first = before == root;
    memcpy(own, in, bytes);
    scale(&kernel->signature, own);
    bool goes_on = is_first || move(comm, before, earlier, bytes, false);
    if (goes_on && !is_first)
        combine(&kernel->signature, own, earlier);
    if (comm->rank == root && getenv("DOUBLE_WRONG_SUM") != NULL)
        memset(own + bytes - element_bytes(kernel->signature.type), 0x55,
               element_bytes(kernel->signature.type));
    if (goes_on && comm->rank == root)
        memcpy(out, own, bytes);
    else if (goes_on)
        goes_on = move(comm, (comm->rank + 1) % comm->size, own, bytes, true);
    free(own);
    free(earlier);
    return goes_on;
}

static bool broadcast(ncclComm_t comm, int root, char *in, char *out, size_t bytes) {
    if (comm->rank != root)
        return move(comm, root, out, bytes, false);
    if (out != NULL && out != in)
        memcpy(out, in, bytes);
    for (int peer = 0; peer < comm->size; peer++) {
        if (peer != root && !move(comm, peer, in, bytes, true))
            return false;
    }
    return true;
}

static void perform(const struct kernel *kernel) {
    ncclComm_t comm = kernel->comm;
    char *in = kernel->in.backing, *out = kernel->out.backing;
    size_t bytes = kernel->signature.count * element_bytes(kernel->signature.type);
    int root = kernel->signature.root;
    switch (kernel->signature.verb) {
    case ALL_REDUCE:
        if (reduce(kernel, 0, in, out))
            broadcast(comm, 0, out, out, bytes);
        break;
    case REDUCE:
        reduce(kernel, root, in, out);
        break;
    case REDUCE_SCATTER:
        while (root < comm->size && reduce(kernel, root, in + root * bytes, out))
            root++;
        break;
    case BROADCAST:
        broadcast(comm, root, in, out, bytes);
        break;
    case ALL_GATHER:
        while (root < comm->size && broadcast(comm, root, in, out + root * bytes, bytes))
            root++;
        break;
    case MESSAGE:
        move(comm, kernel->peer, root == comm->rank ? in : out, bytes, root == comm->rank);
        break;
    }
}

void run_kernel(void *kernel, bool alive) {
    ncclComm_t comm = ((struct kernel *)kernel)->comm;
    ncclResult_t error = (ncclResult_t)double_enter("ncclKernel");
    /* With this one it still signals its peers, as a real kernel does that is aborted. */
    if (error != ncclSuccess && error != ncclInternalError) {
        comm->error = error;
        for (int waited_ms = 0; keep_waiting(comm, &waited_ms);)
            usleep(POLL_MS * 1000);
    }
    if (alive && !comm->is_aborted && agree(kernel))
        perform(kernel);
    if (error != ncclSuccess)
        comm->error = error;
    free(kernel);
    kernels_in_process--;
}
