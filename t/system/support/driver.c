/* A worker for the system tests, on the public API alone. It obeys lines from standard input, each
 * a verb and then key=value fields, all separated by tabs. Replies are lines of JSON.
 *
 *   init [rank size address token external_scheduler ignore_environment setting...]
 *   push_pull in out type count rule [in_place null name transient priority layout timeout_ms
 *                                     gradient compression momentum learning_rate loss_scale]
 *   broadcast in out type count root [null name priority layout timeout_ms]
 *   reduce_scatter in out type count rule [name gradient compression]
 *                          In place. The first ranks get the extra elements.
 *   share_weights in out type count [name timeout_ms]
 *   update_weights in out type count [in_place name timeout_ms staleness]
 *   join [timeout_ms]      Its reply's peer is the last rank to join.
 *   barrier [name priority layout timeout_ms]
 *                          These only prepare a call, and don't reply.
 *   start [steps queue]    Makes the prepared calls back to back.
 *   wait count             Replies for each call: as submitted, or in the queue's order.
 *   flood count [fresh]    Makes so many small push-pulls, under one name or each under a new one.
 *   receive                Waits for a byte from any rank.
 *   get_state name path    Compression's state, to that file if there is any.
 *   set_state name path bytes
 *   free_state name
 *   abort reason
 *   regroup step           Replies as init does.
 *   describe               Likewise, of the job as it is now.
 *   admit
 *   drop_out reason
 *   shutdown
 *   exit status
 *
 * A file "in" that is shorter than its tensor is repeated to fill it. The result then has to repeat
 * likewise, and "out" gets one period. At the end of its input it just returns from main. */
#include <locale.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bpsr.h"

enum {
    MOST_FIELDS = 32,
    MOST_CALLS = 4096,
    GUARD_BYTES = 64, /* No sanitizer sees io_uring write past a buffer. */
    UNWRITTEN = 0xa5,
};

/* It ends with a NULL field. */
struct command {
    char line[8192];
    const char *fields[MOST_FIELDS + 1];
};

struct call {
    struct command command;
    size_t index, bytes, period_bytes;
    unsigned char *period, *in, *out;
    bpsr_op *op;
    int status;
    char error[2048];
};

struct driver {
    bpsr_job *job;
    bpsr_queue *queue;
    struct call *calls[MOST_CALLS];
    size_t prepared, started, reported;
    unsigned long long names_used;
};

static _Noreturn void die(const char *what, const char *detail) {
    fprintf(stderr, "driver: %s: %s\n", what, detail != NULL ? detail : "(none)");
    exit(70);
}

static void *allocate(size_t bytes) {
    void *memory = malloc(bytes > 0 ? bytes : 1);
    if (memory == NULL)
        die("out of memory", NULL);
    return memory;
}

/* ---- Commands and replies ---- */

static void parse(struct command *command, const char *line) {
    snprintf(command->line, sizeof command->line, "%s", line);
    char *rest = command->line;
    rest[strcspn(rest, "\n")] = '\0';
    size_t count = 0;
    do
        command->fields[count++] = strsep(&rest, "\t");
    while (rest != NULL && count < MOST_FIELDS);
    command->fields[count] = NULL;
}

static bool is(const struct command *command, const char *verb) {
    return strcmp(command->fields[0], verb) == 0;
}

static const char *value_of(const char *field, const char *key) {
    size_t length = strlen(key);
    return strncmp(field, key, length) == 0 && field[length] == '=' ? field + length + 1 : NULL;
}

static const char *text(const struct command *command, const char *key) {
    const char *value = NULL;
    for (size_t i = 1; value == NULL && command->fields[i] != NULL; i++)
        value = value_of(command->fields[i], key);
    return value;
}

static long long number(const struct command *command, const char *key) {
    const char *value = text(command, key);
    return value != NULL ? strtoll(value, NULL, 10) : 0;
}

static float fraction(const struct command *command, const char *key) {
    const char *value = text(command, key);
    return value != NULL ? strtof_l(value, NULL, newlocale(LC_ALL_MASK, "C", (locale_t)0)) : 0;
}

static void begin_reply(const char *verb, int status, const char *error) {
    printf("{\"verb\": \"%s\", \"status\": \"%s\", \"error\": \"", verb, bpsr_status_name(status));
    for (; status != 0 && *error != '\0'; error++) {
        unsigned char c = (unsigned char)*error;
        if (c < ' ' || c > '~' || c == '"' || c == '\\')
            printf("\\u%04x", c);
        else
            putchar(c);
    }
    putchar('"');
}

static void end_reply(void) {
    puts("}");
    fflush(stdout);
}

static void reply(const char *verb, int status) {
    begin_reply(verb, status, bpsr_error());
    end_reply();
}

/* ---- Joining ---- */

static void describe(const struct driver *driver, int status) {
    const bpsr_job *job = driver->job;
    bpsr_info info = BPSR_INFO_INIT;
    bpsr_generation generation = BPSR_GENERATION_INIT;
    if (status == 0 && (status = bpsr_get_info(job, &info)) == 0)
        status = bpsr_get_generation(job, &generation);
    begin_reply("init", status, bpsr_error());
    if (status == 0)
        printf(", \"rank\": %d, \"size\": %d, \"local_rank\": %d, \"local_size\": %d, "
               "\"machines\": %d, \"servers\": %d, \"embedded_servers\": %d, \"reactors\": %d, "
               "\"io\": \"%s\", \"generation\": %d, \"step\": %lld, \"holder\": %d, "
               "\"behind\": %d, \"newcomers\": %d, \"asynchronous\": %d",
               bpsr_rank(job), bpsr_size(job), bpsr_local_rank(job), bpsr_local_size(job),
               info.machines, info.servers, info.embedded_servers, info.reactors, info.io,
               generation.number, (long long)generation.step, generation.holder, generation.behind,
               generation.newcomers, info.asynchronous);
    end_reply();
}

static void init(struct driver *driver, const struct command *command) {
    const char *settings[MOST_FIELDS] = {0};
    for (size_t i = 1, count = 0; command->fields[i] != NULL; i++) {
        settings[count] = value_of(command->fields[i], "setting");
        count += settings[count] != NULL;
    }
    const bpsr_config *config =
        BPSR_CONFIG(.rank = (int32_t)number(command, "rank"),
                    .size = (int32_t)number(command, "size"), .address = text(command, "address"),
                    .token = text(command, "token"), .settings = settings,
                    .external_scheduler = (int32_t)number(command, "external_scheduler"),
                    .ignore_environment = (int32_t)number(command, "ignore_environment"));
    describe(driver, bpsr_init(&driver->job, command->fields[1] != NULL ? config : NULL));
}

/* ---- Tensors ---- */

static size_t smaller(size_t a, size_t b) {
    return a < b ? a : b;
}

static void read_period(struct call *call, const char *path) {
    FILE *file = fopen(path, "rb");
    long bytes = file != NULL && fseek(file, 0, SEEK_END) == 0 ? ftell(file) : -1;
    if (bytes < 0 || (bytes == 0 && call->bytes > 0) || fseek(file, 0, SEEK_SET) != 0)
        die("can't use", path);
    call->period_bytes = smaller((size_t)bytes, call->bytes);
    call->period = allocate(call->period_bytes);
    if (fread(call->period, 1, call->period_bytes, file) != call->period_bytes)
        die("can't read", path);
    fclose(file);
}

static void prepare(struct driver *driver, const char *line) {
    if (driver->prepared == MOST_CALLS)
        die("too many calls before a wait", line);
    struct call *call = allocate(sizeof *call);
    *call = (struct call){.index = driver->prepared};
    driver->calls[driver->prepared++] = call;
    const struct command *command = &call->command;
    parse(&call->command, line);
    const char *path = text(command, "in");
    if (path == NULL)
        return;
    call->bytes =
        (size_t)number(command, "count") * bpsr_type_size((bpsr_type)number(command, "type"));
    read_period(call, path);
    call->in = call->out = allocate(call->bytes + GUARD_BYTES);
    for (size_t at = 0; at < call->bytes; at += call->period_bytes)
        memcpy(call->in + at, call->period, smaller(call->period_bytes, call->bytes - at));
    if ((is(command, "push_pull") || is(command, "update_weights")) && !number(command, "in_place"))
        call->out = memset(allocate(call->bytes + GUARD_BYTES), UNWRITTEN, call->bytes);
    memset(call->out + call->bytes, UNWRITTEN, GUARD_BYTES);
}

static bool repeats(const struct call *call, const unsigned char *tensor,
                    const unsigned char *period) {
    for (size_t at = 0; at < call->bytes; at += call->period_bytes) {
        if (memcmp(tensor + at, period, smaller(call->period_bytes, call->bytes - at)) != 0)
            return false;
    }
    return true;
}

/* What is wrong with a finished call's buffers; empty if nothing is. */
static const char *find_damage(const struct call *call) {
    for (size_t i = 0; i < GUARD_BYTES; i++) {
        if (call->out[call->bytes + i] != UNWRITTEN)
            return "it wrote past the output";
    }
    if (call->in != call->out && !repeats(call, call->in, call->period))
        return "it changed the input";
    if (call->status == 0 && !repeats(call, call->out, call->out))
        return "the output doesn't repeat as the inputs do";
    return "";
}

static void write_file(const char *path, const void *contents, size_t bytes) {
    FILE *file = path != NULL ? fopen(path, "wb") : NULL;
    if (file == NULL || fwrite(contents, 1, bytes, file) != bytes || fclose(file) != 0)
        die("can't write", path);
}

/* ---- Calls ---- */

static void note_status(struct call *call, int status) {
    call->status = status;
    snprintf(call->error, sizeof call->error, "%s", status != 0 ? bpsr_error() : "");
}

static int reduce_scatter(const struct driver *driver, struct call *call,
                          const bpsr_options *options, bpsr_op **op) {
    size_t count = (size_t)number(&call->command, "count"), offset = 0;
    size_t rank = (size_t)bpsr_rank(driver->job), size = (size_t)bpsr_size(driver->job),
           counts[64] = {0};
    bpsr_type type = (bpsr_type)number(&call->command, "type");
    for (size_t i = 0; i < size; i++) {
        counts[i] = count / size + (i < count % size);
        offset += i < rank ? counts[i] * bpsr_type_size(type) : 0;
    }
    return bpsr_reduce_scatter(driver->job, call->out, (char *)call->out + offset, counts[rank],
                               counts, type, (bpsr_rule)number(&call->command, "rule"), options,
                               op);
}

static void submit(const struct driver *driver, struct call *call) {
    const struct command *command = &call->command;
    const bpsr_options *options =
        BPSR_OPTIONS(.name = text(command, "name"),
                     .priority = (int32_t)number(command, "priority"),
                     .transient = number(command, "transient") != 0,
                     .layout = (uint64_t)number(command, "layout"),
                     .timeout_ms = (uint32_t)number(command, "timeout_ms"), .user = call,
                     .gradient = (int32_t)number(command, "gradient"),
                     .compression = text(command, "compression"),
                     .momentum = fraction(command, "momentum"),
                     .learning_rate = fraction(command, "learning_rate"),
                     .loss_scale = fraction(command, "loss_scale"),
                     .staleness = (uint32_t)number(command, "staleness"), .queue = driver->queue);
    bpsr_op **op = driver->queue == NULL ? &call->op : NULL;
    void *out = number(command, "null") ? NULL : call->out;
    size_t count = (size_t)number(command, "count");
    bpsr_type type = (bpsr_type)number(command, "type");
    if (is(command, "push_pull"))
        note_status(call, bpsr_push_pull(driver->job, call->in, out, count, type,
                                         (bpsr_rule)number(command, "rule"), options, op));
    else if (is(command, "reduce_scatter"))
        note_status(call, reduce_scatter(driver, call, options, op));
    else if (is(command, "broadcast"))
        note_status(call, bpsr_broadcast(driver->job, out, count, type,
                                         (int)number(command, "root"), options, op));
    else if (is(command, "share_weights"))
        note_status(call, bpsr_share_weights(driver->job, out, count, type, options, op));
    else if (is(command, "update_weights"))
        note_status(call,
                    bpsr_update_weights(driver->job, call->in, out, count, type, options, op));
    else if (is(command, "join"))
        note_status(call, bpsr_join(driver->job, options, op));
    else
        note_status(call, bpsr_barrier(driver->job, options, op));
}

/* Every step but the last is waited for here, and must succeed. */
static void start(struct driver *driver, const struct command *command) {
    for (long long step = 1; step < number(command, "steps"); step++) {
        for (size_t i = driver->started; i < driver->prepared; i++)
            submit(driver, driver->calls[i]);
        for (size_t i = driver->started; i < driver->prepared; i++) {
            if (bpsr_wait(driver->calls[i]->op) != 0)
                die("a step failed", bpsr_error());
        }
    }
    if (number(command, "queue") && bpsr_queue_create(&driver->queue) != 0)
        die("no queue", bpsr_error());
    while (driver->started < driver->prepared)
        submit(driver, driver->calls[driver->started++]);
    reply("start", 0);
}

/* The buffers are freed at once, so that a sanitizer sees any later use of them. */
static void finish(struct call *call) {
    int peer = -1;
    if (call->op != NULL && is(&call->command, "join") && bpsr_wait_for(call->op, -1) == 0)
        peer = bpsr_op_peer(call->op);
    if (call->op != NULL)
        note_status(call, bpsr_wait(call->op));
    if (call->out != NULL && call->status == 0)
        write_file(text(&call->command, "out"), call->out, call->period_bytes);
    begin_reply("wait", call->status, call->error);
    printf(", \"index\": %zu, \"peer\": %d, \"damage\": \"%s\"", call->index, peer,
           call->out != NULL ? find_damage(call) : "");
    end_reply();
    if (call->out != call->in)
        free(call->out);
    free(call->in);
    free(call->period);
    free(call);
}

static struct call *next_to_finish(const struct driver *driver) {
    bpsr_op *op;
    if (driver->queue == NULL)
        return driver->calls[driver->reported];
    if (bpsr_queue_reap(driver->queue, &op, 1, -1) != 1)
        die("nothing was reaped", bpsr_error());
    struct call *call = bpsr_op_user(op);
    call->op = op;
    return call;
}

static void wait_for_calls(struct driver *driver, const struct command *command) {
    size_t end = smaller(driver->reported + (size_t)number(command, "count"), driver->started);
    for (; driver->reported < end; driver->reported++)
        finish(next_to_finish(driver));
    if (driver->reported < driver->prepared)
        return;
    driver->prepared = driver->started = driver->reported = 0;
    bpsr_queue_destroy(driver->queue);
    driver->queue = NULL;
}

static int flood(struct driver *driver, const struct command *command) {
    enum {
        BATCH = 1000
    };
    bool fresh = number(command, "fresh");
    int64_t rank = bpsr_rank(driver->job), size = bpsr_size(driver->job), values[BATCH];
    bpsr_op *ops[BATCH];
    int status = 0;
    for (int64_t done = 0; done < number(command, "count") && status == 0; done += BATCH) {
        int made = 0;
        for (; made < BATCH && status == 0; made += status == 0) {
            char name[32];
            snprintf(name, sizeof name, "step.%llu", fresh ? ++driver->names_used : 0);
            values[made] = (done + made) * (rank + 1);
            status = bpsr_push_pull(driver->job, &values[made], &values[made], 1, BPSR_INT64,
                                    BPSR_SUM, BPSR_OPTIONS(.name = name), &ops[made]);
        }
        for (int i = 0; i < made; i++) {
            int outcome = bpsr_wait(ops[i]);
            if (outcome == 0 && values[i] != (done + i) * size * (size + 1) / 2)
                die("a sum is wrong", NULL);
            status = outcome != 0 ? outcome : status;
        }
    }
    return status;
}

static int receive(const struct driver *driver) {
    uint8_t byte;
    bpsr_op *op;
    int status = bpsr_receive(driver->job, &byte, 1, BPSR_UINT8, BPSR_ANY_SOURCE, 0, NULL, &op);
    return status != 0 ? status : bpsr_wait(op);
}

static int act_on_state(const struct driver *driver, const struct command *command) {
    const bpsr_options *options = BPSR_OPTIONS(.name = text(command, "name"));
    struct call file = {0};
    const char *path = text(command, "path");
    void *state = NULL;
    bpsr_op *op;
    int status;
    if (is(command, "get_state")) {
        status = bpsr_get_compression_state(driver->job, &state, &file.period_bytes, options, &op);
    } else if (is(command, "set_state")) {
        file.bytes = (size_t)number(command, "bytes");
        read_period(&file, path);
        status = bpsr_set_compression_state(driver->job, file.period, file.bytes, options, &op);
    } else {
        status = bpsr_free_compression_state(driver->job, options, &op);
    }
    status = status != 0 ? status : bpsr_wait(op);
    if (state != NULL)
        write_file(path, state, file.period_bytes);
    free(state);
    free(file.period);
    return status;
}

static void obey(struct driver *driver, const char *line) {
    struct command command;
    parse(&command, line);
    if (is(&command, "init")) {
        init(driver, &command);
    } else if (is(&command, "push_pull") || is(&command, "reduce_scatter") ||
               is(&command, "broadcast") || is(&command, "barrier") || is(&command, "join") ||
               is(&command, "share_weights") || is(&command, "update_weights")) {
        prepare(driver, line);
    } else if (is(&command, "start")) {
        start(driver, &command);
    } else if (is(&command, "wait")) {
        wait_for_calls(driver, &command);
    } else if (is(&command, "flood")) {
        reply("flood", flood(driver, &command));
    } else if (is(&command, "receive")) {
        reply("receive", receive(driver));
    } else if (is(&command, "get_state") || is(&command, "set_state") ||
               is(&command, "free_state")) {
        reply(command.fields[0], act_on_state(driver, &command));
    } else if (is(&command, "abort")) {
        reply("abort", bpsr_abort(driver->job, text(&command, "reason")));
    } else if (is(&command, "regroup")) {
        describe(driver, bpsr_regroup(&driver->job, number(&command, "step")));
    } else if (is(&command, "describe")) {
        describe(driver, 0);
    } else if (is(&command, "admit")) {
        reply("admit", bpsr_admit(driver->job));
    } else if (is(&command, "drop_out")) {
        reply("drop_out", bpsr_drop_out(driver->job, text(&command, "reason")));
    } else if (is(&command, "shutdown")) {
        reply("shutdown", bpsr_shutdown(driver->job));
        driver->job = NULL;
    } else if (is(&command, "exit")) {
        exit((int)number(&command, "status"));
    } else {
        die("unknown command", line);
    }
}

int main(void) {
    static struct driver driver;
    setlocale(LC_ALL, ""); /* As Python does. */
    char line[sizeof((struct command *)0)->line];
    while (fgets(line, sizeof line, stdin) != NULL)
        obey(&driver, line);
    return 0;
}
