/* NCCL's double: its functions. A call that gives ncclInProgress advances only while it is polled,
 * so its kernels are truly not in the stream until then. DOUBLE_NCCL_VERSION sets the version,
 * and DOUBLE_NCCL_HOST the address at which it listens when NCCL would (loopback).
 *
 * A call, or a group of them, counts as one "ncclLaunch". Real kernels of two communicators may
 * deadlock, so here it is a breach to have both in flight. */
#include <arpa/inet.h>
#include <ifaddrs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "../numbers.h"
#include "kernel.h"

/* nccl.h declares these without a prototype. */
ncclResult_t ncclGroupStart(void); /* NOLINT(readability-redundant-declaration) */
ncclResult_t ncclGroupEnd(void);   /* NOLINT(readability-redundant-declaration) */

static _Thread_local int group_depth;
static _Thread_local struct kernel *grouped;

#define ENTER(call)                                                                                \
    do {                                                                                           \
        int code = double_enter(call);                                                             \
        if (code != 0)                                                                             \
            return (ncclResult_t)code;                                                             \
    } while (0)

ncclResult_t ncclGetVersion(int *version) {
    const char *setting = getenv("DOUBLE_NCCL_VERSION");
    *version = setting != NULL ? (int)strtol(setting, NULL, 10) : NCCL_VERSION_CODE;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclSystemError    ? "unhandled system error"
           : result == ncclInvalidUsage ? "invalid usage"
                                        : "another error";
}

const char *ncclGetLastError(ncclComm_t comm) {
    (void)comm;
    return "";
}

/* ---- Connecting ---- */

static void choose_interface(void) {
    struct ifaddrs *interfaces;
    if (getifaddrs(&interfaces) == 0)
        freeifaddrs(interfaces);
}

static pthread_once_t interface_chosen = PTHREAD_ONCE_INIT;

/* The port stays open, like the one by which NCCL's processes watch one another. */
static void *open_port(void *unused) {
    const char *host = getenv("DOUBLE_NCCL_HOST");
    host = host != NULL ? host : "127.0.0.1";
    pthread_once(&interface_chosen, choose_interface);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = inet_addr(host)};
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof address) != 0 || listen(fd, 16) != 0)
        double_breach("can't listen at %s", host);
    return unused;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId) {
    ENTER("ncclGetUniqueId");
    open_port(NULL);
    return getrandom(uniqueId, sizeof *uniqueId, 0) == sizeof *uniqueId ? ncclSuccess
                                                                        : ncclSystemError;
}

static struct sockaddr_un address_of(ncclComm_t comm, int rank) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    uint64_t hash = 0;
    for (size_t i = 0; i < sizeof comm->id; i++)
        hash = hash * 1000003 + (unsigned char)comm->id.internal[i];
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "nccl-double-%llx-%d",
             (unsigned long long)hash, rank);
    return address;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config) {
    ENTER("ncclCommInitRankConfig");
    if (config->magic != 0xcafebeef || config->blocking != 0)
        double_breach("a blocking communicator can't be aborted safely");
    if (double_current_gpu() < 0 || nranks > DOUBLE_MOST_GPUS || rank < 0 || rank >= nranks)
        double_breach("rank %d of %d is impossible, or has no context", rank, nranks);
    pthread_t thread; /* A non-blocking communicator is set up on one of NCCL's own. */
    if (pthread_create(&thread, NULL, open_port, NULL) == 0)
        pthread_join(thread, NULL);
    ncclComm_t fresh = *comm = calloc(1, sizeof *fresh);
    fresh->rank = rank;
    fresh->size = nranks;
    fresh->gpu = double_current_gpu();
    fresh->id = commId;
    memset(fresh->peers, -1, sizeof fresh->peers);
    fresh->listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    struct sockaddr_un address = address_of(fresh, rank);
    if (bind(fresh->listener, (struct sockaddr *)&address, sizeof address) != 0 ||
        listen(fresh->listener, DOUBLE_MOST_GPUS) != 0)
        double_breach("two ranks have the number %d", rank);
    double_count_object(1);
    return ncclInProgress;
}

/* Each rank dials those below it. Ranks that claim to be different hosts may share a GPU. */
static bool connect_more(ncclComm_t comm) {
    struct {
        int rank, gpu;
    } hello = {comm->rank, comm->gpu};
    int connected = 0;
    for (int peer = 0; peer < comm->rank; peer++) {
        if (comm->peers[peer] >= 0)
            continue;
        struct sockaddr_un address = address_of(comm, peer);
        int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
        if (connect(fd, (struct sockaddr *)&address, sizeof address) == 0 &&
            send(fd, &hello, sizeof hello, MSG_NOSIGNAL) == sizeof hello)
            comm->peers[peer] = fd;
        else
            close(fd);
    }
    for (int fd; (fd = accept4(comm->listener, NULL, NULL, SOCK_CLOEXEC)) >= 0;) {
        if (recv(fd, &hello, sizeof hello, MSG_WAITALL) != sizeof hello) {
            close(fd);
            continue;
        }
        comm->peers[hello.rank] = fd;
        if (hello.gpu == comm->gpu && getenv("NCCL_HOSTID") == NULL)
            comm->error = ncclInvalidUsage;
    }
    for (int peer = 0; peer < comm->size; peer++)
        connected += comm->peers[peer] >= 0;
    return connected == comm->size - 1;
}

/* ---- Launching ---- */

static bool is_busy(ncclComm_t comm) {
    return !comm->is_connected || comm->unlaunched != NULL || comm->polls_left > 0;
}

static void require_idle(ncclComm_t comm, const char *call) {
    if (is_busy(comm) || comm->is_finalized)
        double_breach("%s came while the communicator was in progress, or finalized", call);
    if (double_current_gpu() != comm->gpu)
        double_breach("%s came with another GPU's context", call);
}

static void launch_all(ncclComm_t comm) {
    static _Atomic(ncclComm_t) latest;
    if (atomic_exchange(&latest, comm) != comm && kernels_in_process > 0)
        double_breach("two communicators have kernels in flight, which may deadlock");
    double_enter("ncclLaunch");
    for (struct kernel *kernel; (kernel = comm->unlaunched) != NULL;) {
        comm->unlaunched = kernel->next;
        kernels_in_process++;
        if (double_launch(kernel->stream, &kernel->in, &kernel->out, run_kernel, kernel) !=
            CUDA_SUCCESS) {
            comm->error = ncclUnhandledCudaError;
            kernels_in_process--;
            free(kernel);
        }
    }
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
    ENTER("ncclCommGetAsyncError");
    if (!comm->is_connected)
        comm->is_connected = connect_more(comm);
    if (comm->polls_left > 0 && --comm->polls_left == 0)
        launch_all(comm);
    *asyncError = comm->error != ncclSuccess ? comm->error
                  : is_busy(comm)            ? ncclInProgress
                                             : ncclSuccess;
    return ncclSuccess;
}

ncclResult_t ncclGroupStart(void) {
    ENTER("ncclGroupStart");
    group_depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
    if (group_depth == 0)
        double_breach("ncclGroupEnd came without ncclGroupStart");
    if (--group_depth > 0 || grouped == NULL)
        return ncclSuccess;
    ncclComm_t comm = grouped->comm;
    comm->unlaunched = grouped;
    grouped = NULL;
    comm->polls_left = (int)double_random(4);
    ENTER("ncclGroupEnd");
    if (comm->polls_left > 0)
        return ncclInProgress;
    launch_all(comm);
    return comm->error;
}

static void choose_factor(ncclComm_t comm, struct signature *signature) {
    int index = (int)signature->rule - (int)ncclNumOps;
    signature->factor = signature->rule == ncclAvg ? 1.0 / comm->size : 1;
    if (index < 0)
        return;
    if (index >= comm->scaling_count || comm->scalings[index].type != signature->type)
        double_breach("the rule %d was not made for this communicator and type", index);
    signature->factor = comm->scalings[index].factor;
    signature->rule = ncclSum;
}

/* A group's messages move all at once. Here they go one by one, but in an order that all share. */
static int place_in_group(const struct kernel *kernel) {
    if (kernel->signature.verb != MESSAGE)
        return 0;
    int sender = kernel->signature.root;
    return sender * DOUBLE_MOST_GPUS + (sender == kernel->peer ? kernel->comm->rank : kernel->peer);
}

/* Blocks are of count elements. Buffers may overlap only where one is this rank's block of the
 * other. */
static ncclResult_t add(const char *call, struct kernel kernel, const void *in, int in_blocks,
                        void *out, int out_blocks) {
    ENTER(call);
    ncclComm_t comm = kernel.comm;
    size_t width = element_bytes(kernel.signature.type), bytes = kernel.signature.count * width;
    uintptr_t from = (uintptr_t)in, to = (uintptr_t)out;
    require_idle(comm, call);
    choose_factor(comm, &kernel.signature);
    kernel.in = (struct double_access){in, in_blocks * bytes, NULL};
    kernel.out = (struct double_access){out, out_blocks * bytes, NULL};
    if (bytes == 0 || from % width != 0 || to % width != 0 ||
        (unsigned)kernel.signature.root >= (unsigned)comm->size ||
        (unsigned)kernel.peer >= (unsigned)comm->size)
        double_breach("%s has no elements, a misaligned buffer or an impossible rank", call);
    if (in_blocks > 0 && out_blocks > 0 && from < to + kernel.out.bytes &&
        to < from + kernel.in.bytes &&
        from + (in_blocks > 1 ? comm->rank * bytes : 0) !=
            to + (out_blocks > 1 ? comm->rank * bytes : 0))
        double_breach("%s has buffers that overlap without being in place", call);
    group_depth++;
    struct kernel **end = &grouped;
    while (*end != NULL && place_in_group(*end) <= place_in_group(&kernel))
        end = &(*end)->next;
    kernel.next = *end;
    *end = malloc(sizeof kernel);
    **end = kernel;
    return ncclGroupEnd();
}

#define KERNEL(verb, root, count, rule)                                                            \
    ((struct kernel){                                                                              \
        .comm = comm, .stream = stream, .signature = {verb, root, count, datatype, rule, 1}})

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
    return add(__func__, KERNEL(ALL_REDUCE, 0, count, op), sendbuff, 1, recvbuff, 1);
}

ncclResult_t ncclReduce(const void *sendbuff, void *recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
    return add(__func__, KERNEL(REDUCE, root, count, op), sendbuff, 1, recvbuff,
               root == comm->rank);
}

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
    return add(__func__, KERNEL(REDUCE_SCATTER, 0, recvcount, op), sendbuff, comm->size, recvbuff,
               1);
}

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    bool is_root = root == comm->rank;
    return add(__func__, KERNEL(BROADCAST, root, count, ncclSum), sendbuff, is_root, recvbuff,
               !is_root || sendbuff != recvbuff);
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
    return add(__func__, KERNEL(ALL_GATHER, 0, sendcount, ncclSum), sendbuff, 1, recvbuff,
               comm->size);
}

ncclResult_t ncclSend(const void *sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    struct kernel kernel = KERNEL(MESSAGE, comm->rank, count, ncclSum);
    kernel.peer = peer;
    return add(__func__, kernel, sendbuff, 1, NULL, 0);
}

ncclResult_t ncclRecv(void *recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    struct kernel kernel = KERNEL(MESSAGE, peer, count, ncclSum);
    kernel.peer = peer;
    return add(__func__, kernel, NULL, 0, recvbuff, 1);
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t datatype,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
    ENTER("ncclRedOpCreatePreMulSum");
    require_idle(comm, __func__);
    if (residence != ncclScalarHostImmediate || float_type(datatype) == 0 ||
        comm->scaling_count == sizeof comm->scalings / sizeof *comm->scalings)
        double_breach("this scaled sum is not modelled");
    *op = (ncclRedOp_t)(ncclNumOps + comm->scaling_count);
    comm->scalings[comm->scaling_count++] =
        (struct scaling){datatype, load_float(scalar, 0, float_type(datatype))};
    return ncclSuccess;
}

/* ---- Ending ---- */

/* It frees memory, and so waits for other communicators' kernels too. */
static ncclResult_t release(ncclComm_t comm, const char *call) {
    while (kernels_in_process > 0)
        usleep(1000);
    for (struct kernel *kernel; (kernel = comm->unlaunched) != NULL; free(kernel))
        comm->unlaunched = kernel->next;
    for (int peer = 0; peer < comm->size; peer++) {
        if (comm->peers[peer] >= 0)
            close(comm->peers[peer]);
    }
    close(comm->listener);
    free(comm);
    double_count_object(-1);
    return (ncclResult_t)double_enter(call);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    ENTER("ncclCommFinalize");
    require_idle(comm, __func__);
    comm->is_finalized = true;
    comm->polls_left = 2;
    return ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    if (!comm->is_finalized || is_busy(comm) || comm->error != ncclSuccess)
        double_breach("ncclCommDestroy may hang, unless ncclCommFinalize has succeeded");
    return release(comm, __func__);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    comm->is_aborted = true;
    return release(comm, __func__);
}
