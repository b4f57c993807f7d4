#include "gpus.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define SEPARATORS ", \t\r\n\"'"
#define PATIENCE_SECONDS 60

/* Declared here, so that a build without cuda.h can count too. */
static int count_with_driver(void) {
    int (*start)(unsigned flags), (*count_devices)(int *count);
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    void *symbols[] = {driver != NULL ? dlsym(driver, "cuInit") : NULL,
                       driver != NULL ? dlsym(driver, "cuDeviceGetCount") : NULL};
    memcpy(&start, &symbols[0], sizeof start);
    memcpy(&count_devices, &symbols[1], sizeof count_devices);
    int count = 0;
    return start != NULL && count_devices != NULL && start(0) == 0 && count_devices(&count) == 0
               ? count
               : 0;
}

/* In a child: the driver's threads would take the signals that the supervisor waits for. */
static int count_all(void) {
    int ends[2], count = 0;
    if (pipe(ends) != 0)
        return 0;
    pid_t child = fork();
    if (child == 0) {
        alarm(PATIENCE_SECONDS);
        count = count_with_driver();
        _exit(write(ends[1], &count, sizeof count) != sizeof count);
    }
    close(ends[1]);
    if (read(ends[0], &count, sizeof count) != sizeof count)
        count = 0;
    close(ends[0]);
    while (child > 0 && waitpid(child, NULL, 0) < 0 && errno == EINTR)
        continue;
    return count;
}

static bool begins_with_word(const char *list, const char *word) {
    return strcspn(list, SEPARATORS) == strlen(word) && strncmp(list, word, strlen(word)) == 0;
}

/* Not from the settings, which cut a long list of UUIDs short. */
int count_gpus(void) {
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    if (list == NULL)
        list = getenv("NVIDIA_VISIBLE_DEVICES");
    int count = 0;
    for (; list != NULL && *(list += strspn(list, SEPARATORS)) != '\0'; count++) {
        if (begins_with_word(list, "all"))
            return count_all();
        /* CUDA too stops at the first item that is no GPU. */
        if (*list == '-' || begins_with_word(list, "none") || begins_with_word(list, "void") ||
            begins_with_word(list, "NoDevFiles"))
            break;
        list += strcspn(list, ",");
    }
    return count;
}
