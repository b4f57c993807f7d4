/* Preloaded, it counts the bytes that a process and all of its libraries copy in blocks of at least
 * 1 KiB, and leaves the total in the file "copied-PID" as the process ends. */
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

/* Not from string.h, whose fortified forms couldn't be defined again. */
void *memcpy(void *to, const void *from, size_t bytes);
void *memmove(void *to, const void *from, size_t bytes);
void bcopy(const void *from, void *to, size_t bytes);

/* Or the compiler would make it memmove again. */
static void (*volatile copy)(const void *, void *, size_t) = bcopy;
static atomic_size_t copied;

void *memmove(void *to, const void *from, size_t bytes) {
    if (bytes >= 1024)
        copied += bytes;
    copy(from, to, bytes);
    return to;
}

void *memcpy(void *to, const void *from, size_t bytes) __attribute__((alias("memmove")));

__attribute__((destructor)) static void report(void) {
    char name[32];
    snprintf(name, sizeof name, "copied-%d", (int)getpid());
    FILE *file = fopen(name, "we");
    if (file != NULL) {
        fprintf(file, "%zu\n", (size_t)copied);
        fclose(file);
    }
}
