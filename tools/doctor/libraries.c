/* Each library is loaded in a child: a broken driver may crash or hang, and merely loading
 * libfabric can replace signal handlers. */
#include "libraries.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/shape.h"
#include "base/text.h"
#include "base/util.h"
#include "reactor/fabric/fabric.h"

enum {
    PATIENCE_SECONDS = 30, /* A driver that isn't resident starts each GPU in turn. */
    CUDA_STUB = 34,
    CUDA_NO_DEVICE = 100,
};

struct library {
    const char *check, *file, *version_function;
    const char *if_absent;
    /* version is the address of version_function. */
    void (*describe)(struct findings *findings, const char *check, void *handle, void *version);
};

static void describe_cuda(struct findings *findings, const char *check, void *handle,
                          void *version) {
    int (*get_version)(int *) = (int (*)(int *))version;
    int (*start)(unsigned) = (int (*)(unsigned))dlsym(handle, "cuInit");
    int (*count_devices)(int *) = (int (*)(int *))dlsym(handle, "cuDeviceGetCount");
    int number = 0, devices = 0, error = start != NULL && count_devices != NULL ? start(0) : -1;
    if (error == 0)
        error = count_devices(&devices);
    get_version(&number);
    if (error == 0)
        findings_add(findings, LEVEL_OK, check, "a driver for CUDA %d.%d, with %d device%s",
                     number / 1000, number % 1000 / 10, devices, bpsr_plural(devices));
    else if (error == CUDA_NO_DEVICE)
        finding_remedy(findings_add(findings, LEVEL_NOTE, check, "the driver sees no device"),
                       "if there is one, check CUDA_VISIBLE_DEVICES and a container's --gpus");
    else if (error == CUDA_STUB)
        finding_remedy(
            findings_add(findings, LEVEL_WARNING, check, "the toolkit's stub hides any driver"),
            "take its stubs folder out of LD_LIBRARY_PATH");
    else
        finding_remedy(findings_add(findings, LEVEL_WARNING, check,
                                    "the driver doesn't start: CUDA error %d", error),
                       "see what nvidia-smi says; after an update of the driver, reboot");
}

static void describe_nccl(struct findings *findings, const char *check, void *handle,
                          void *version) {
    (void)handle;
    int number = 0;
    ((int (*)(int *))version)(&number);
    int major = number < 10000 ? 1000 : 10000; /* The minor number got a second digit in 2.9. */
    findings_add(findings, LEVEL_OK, check, "NCCL %d.%d.%d", number / major, number % major / 100,
                 number % 100);
}

static void describe_fabric(struct findings *findings, const char *check, void *handle,
                            void *version) {
    (void)handle;
    uint32_t number = ((uint32_t(*)(void))version)();
    struct bpsr_fabric_device device;
    struct bpsr_fault fault;
    int status = bpsr_fabric_find(&device, "", 1, &fault);
    struct finding *finding =
        findings_add(findings, LEVEL_OK, check, "libfabric %u.%u", number >> 16, number & 0xffff);
    if (device.name[0] == '\0') {
        bpsr_text_append(finding->text, sizeof finding->text,
                         status == BPSR_ERR_UNSUPPORTED ? ", but this build has no RDMA support"
                                                        : ", with no RDMA device");
        return;
    }
    bpsr_text_append(finding->text, sizeof finding->text,
                     ", with %s on %s, which DMLC_ENABLE_RDMA=1 %s%s", device.provider, device.name,
                     status == 0 ? "would use" : "can't use: ", status == 0 ? "" : fault.text);
    finding->level = status == 0 ? LEVEL_OK : LEVEL_NOTE;
}

/* Checking the settings has loaded it into this process already, and reported any failure. */
static void check_rdma(struct findings *findings, const struct bpsr_settings *settings) {
    static const char check[] = "libfabric";
    struct bpsr_fabric_device device;
    struct bpsr_fault fault;
    if (bpsr_fabric_find(&device, settings->rdma_device, bpsr_shape_guess(settings).lanes,
                         &fault) != 0)
        return;
    if (!device.is_hardware) {
        finding_remedy(findings_add(findings, LEVEL_NOTE, check,
                                    "lanes use %s, which may be only software", device.provider),
                       "for verbs or EFA, unset FI_PROVIDER");
        return;
    }
    findings_add(findings, LEVEL_OK, check, "lanes use RDMA, and an endpoint of %s opens on %s",
                 device.provider, device.name);
    if (device.lockable_bytes != UINT64_MAX)
        finding_remedy(findings_add(findings, LEVEL_WARNING, check,
                                    "only %ju KiB may be locked, so lanes may have few buffers",
                                    (uintmax_t)device.lockable_bytes >> 10),
                       "make ulimit -l, or a container's --ulimit memlock, unlimited");
}

static _Noreturn void load_in_child(const struct library *library, int out) {
    struct findings findings = {0};
    dup2(STDERR_FILENO, STDOUT_FILENO); /* What a library prints must stay out of the report. */
    void *handle = dlopen(library->file, RTLD_NOW | RTLD_LOCAL);
    void *version = handle != NULL ? dlsym(handle, library->version_function) : NULL;
    const char *error = version == NULL ? dlerror() : NULL;
    if (version != NULL)
        library->describe(&findings, library->check, handle, version);
    else if (error != NULL && strncmp(error, library->file, strlen(library->file)) == 0)
        finding_remedy(
            findings_add(&findings, LEVEL_NOTE, library->check, "%s is absent", library->file),
            "%s", library->if_absent);
    else
        finding_remedy(findings_add(&findings, LEVEL_WARNING, library->check,
                                    "%s can't be used: %s", library->file,
                                    error != NULL ? error : "it is empty"),
                       "reinstall it, or correct LD_LIBRARY_PATH");
    _exit(write(out, findings.all, sizeof *findings.all) != (ssize_t)sizeof *findings.all);
}

static void check_library(struct findings *findings, const struct library *library) {
    int ends[2] = {-1, -1};
    pid_t child = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
    if (child == 0)
        load_in_child(library, ends[1]);
    int error = errno;
    close(ends[1]);
    struct finding answer;
    if (child < 0) {
        finding_remedy(findings_add(findings, LEVEL_WARNING, library->check,
                                    "can't start a process to load %s: %s", library->file,
                                    bpsr_errno_text(error)),
                       "raise ulimit -u and ulimit -n");
    } else if (poll(&(struct pollfd){ends[0], POLLIN, 0}, 1, PATIENCE_SECONDS * 1000) != 1) {
        kill(child, SIGKILL); /* Not waited for: one that is stuck in a driver may never end. */
        finding_remedy(findings_add(findings, LEVEL_WARNING, library->check,
                                    "%s gave no answer in %d s", library->file, PATIENCE_SECONDS),
                       "look for its driver's errors in dmesg");
    } else {
        bool answered = read(ends[0], &answer, sizeof answer) == (ssize_t)sizeof answer;
        waitpid(child, NULL, 0);
        struct finding *finding =
            findings_add(findings, LEVEL_WARNING, library->check,
                         "%s ended the process that loaded it", library->file);
        finding_remedy(finding, "reinstall it, or correct LD_LIBRARY_PATH");
        if (answered)
            *finding = answer;
    }
    close(ends[0]);
}

void libraries_check(struct findings *findings, const struct bpsr_settings *settings) {
    static const struct library libraries[] = {
        {"cuda", "libcuda.so.1", "cuDriverGetVersion",
         "only GPUs need it; it comes with NVIDIA's driver", describe_cuda},
        {"nccl", "libnccl.so.2", "ncclGetVersion",
         "only GPUs need it, and a framework may bring its own", describe_nccl},
        {"libfabric", "libfabric.so.1", "fi_version", "only RDMA needs it", describe_fabric},
    };
    for (size_t i = 0; i < BPSR_COUNT(libraries); i++) {
        if (libraries[i].describe == describe_fabric && settings->rdma)
            check_rdma(findings, settings);
        else
            check_library(findings, &libraries[i]);
    }
}
