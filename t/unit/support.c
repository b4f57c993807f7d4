#include "support.h"

#include <ctype.h>
#include <dirent.h>
#include <time.h>
#include <unistd.h>

enum bpsr_io_choice backends[2] = {BPSR_IO_URING, BPSR_IO_LIBEVENT};

static const struct bpsr_log quiet = {.source = "test", .least = BPSR_LOG_WARNING};

static uint64_t seed(void) {
    const char *text = getenv("TEST_SEED");
    return text != NULL ? strtoull(text, NULL, 10) : 1;
}

void give_up(const char *file, int line, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "%s:%d: with TEST_SEED=%llu: ", file, line, (unsigned long long)seed());
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    if (gettid() == getpid())
        _fail(file, line);
    /* Not abort: cmocka may catch signals, on a thread that it can't jump from. */
    _exit(EXIT_FAILURE);
}

static bool begins_with(const char *text, const char *facts) {
    for (; *facts != '*'; text++, facts++) {
        if (*facts == '\0')
            return true;
        if (*text != *facts)
            return false;
    }
    for (; !begins_with(text, facts + 1); text++) {
        if (*text == '\0' || isdigit((unsigned char)*text))
            return false;
    }
    return true;
}

void require_mention(const char *text, const char *facts, const char *file, int line) {
    for (const char *rest = text; !begins_with(rest, facts); rest++) {
        if (*rest == '\0')
            give_up(file, line, "\"%s\" doesn't mention \"%s\"", text, facts);
    }
}

struct random random_stream(uint64_t stream) {
    struct random random = {seed()};
    random.state = random_next(&random) ^ stream;
    random.state = random_next(&random);
    return random;
}

/* SplitMix64, by Steele, Lea and Flood. */
UNSHARED uint64_t random_next(struct random *random) {
    uint64_t value = random->state += 0x9e3779b97f4a7c15;
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
}

uint32_t random_below(struct random *random, uint32_t bound) {
    return (uint32_t)((random_next(random) >> 32) * bound >> 32);
}

UNSHARED void random_fill(struct random *random, void *bytes, size_t length) {
    size_t done = 0;
    for (uint64_t value; done + sizeof value <= length; done += sizeof value) {
        value = random_next(random);
        memcpy((char *)bytes + done, &value, sizeof value);
    }
    if (done < length)
        memcpy((char *)bytes + done, &(uint64_t){random_next(random)}, length - done);
}

UNSHARED void add_words(uint32_t *sum, const uint32_t *part, size_t count) {
    for (size_t i = 0; i < count; i++)
        sum[i] += part[i];
}

void random_order(struct random *random, uint32_t *order, uint32_t count) {
    for (uint32_t i = 0; i < count; i++) {
        uint32_t other = random_below(random, i + 1);
        order[i] = other < i ? order[other] : i;
        order[other] = i;
    }
}

void *allocate(size_t bytes) {
    void *memory = calloc(1, bytes + (bytes == 0));
    REQUIRE(memory != NULL);
    return memory;
}

void sleep_ms(int milliseconds) {
    struct timespec left = {milliseconds / 1000, milliseconds % 1000 * BPSR_MILLISECOND};
    while (nanosleep(&left, &left) != 0)
        continue;
}

void await(struct bpsr_gate *gate) {
    REQUIRE(bpsr_gate_wait(gate, bpsr_deadline_ns(PATIENCE_MS)));
}

int count_entries(const char *path) {
    DIR *folder = opendir(path);
    REQUIRE(folder != NULL);
    int count = 0;
    while (readdir(folder) != NULL)
        count++;
    closedir(folder);
    return count;
}

struct runner {
    pthread_t thread;
    void (*body)(void *context, uint32_t number);
    void *context;
    uint32_t number;
};

static void *run_body(void *argument) {
    struct runner *runner = argument;
    runner->body(runner->context, runner->number);
    return NULL;
}

void in_threads(uint32_t count, void (*body)(void *context, uint32_t number), void *context) {
    struct runner *runners = allocate(count * sizeof *runners);
    for (uint32_t i = 0; i < count; i++) {
        runners[i] = (struct runner){.body = body, .context = context, .number = i};
        REQUIRE(pthread_create(&runners[i].thread, NULL, run_body, &runners[i]) == 0);
    }
    for (uint32_t i = 0; i < count; i++)
        pthread_join(runners[i].thread, NULL);
    free(runners);
}

enum bpsr_io_choice backend_of(void **state) {
    enum bpsr_io_choice io = *(enum bpsr_io_choice *)*state;
    if (io != BPSR_IO_URING)
        return io;
    struct bpsr_reactor probe;
    struct bpsr_fault fault;
    if (bpsr_reactor_start(&probe, 1, "", io, &quiet, &fault) != 0) {
        print_message("%s\n", fault.text);
        skip();
    }
    bpsr_reactor_stop(&probe);
    bpsr_reactor_destroy(&probe);
    return io;
}

struct bpsr_reactor *start_reactor(void **state, uint32_t core_count) {
    enum bpsr_io_choice io = backend_of(state);
    struct bpsr_reactor *reactor = allocate(sizeof *reactor);
    struct bpsr_fault fault;
    if (bpsr_reactor_start(reactor, core_count, "", io, &quiet, &fault) != 0)
        give_up(__FILE__, __LINE__, "%s", fault.text);
    REQUIRE(reactor->cores[0].backend ==
            (io == BPSR_IO_URING ? &bpsr_backend_uring : &bpsr_backend_libevent));
    return reactor;
}

void stop_reactor(struct bpsr_reactor *reactor) {
    bpsr_reactor_stop(reactor);
    for (uint32_t i = 0; i < reactor->core_count; i++)
        REQUIRE(reactor->cores[i].pool.blocks_lent == 0);
    bpsr_reactor_destroy(reactor);
    free(reactor);
}

struct errand {
    struct bpsr_mail mail;
    void (*function)(void *context);
    void *context;
    struct bpsr_gate done;
};

static void run_errand(struct bpsr_mail *mail) {
    struct errand *errand = BPSR_CONTAINER(mail, struct errand, mail);
    errand->function(errand->context);
    bpsr_gate_open(&errand->done);
}

void run_on(struct bpsr_core *core, void (*function)(void *context), void *context) {
    struct errand errand = {.function = function, .context = context};
    bpsr_mail_post(core, &errand.mail, run_errand);
    await(&errand.done);
}
