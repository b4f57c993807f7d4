#include "reactor/random.h"

#include <errno.h>
#include <unistd.h>

int bpsr_random(void *bytes, size_t length) {
    return getentropy(bytes, length) == 0 ? 0 : -errno;
}
