#include "probe.h"

#include <math.h>

#include "worker/session/job.h"

enum {
    MOST_PINGS = 32,
    IN_FLIGHT = 2, /* So that the link never waits for this thread. */
    FIRST_BYTES = 16 << 10,
    MOST_BYTES = 16 << 20,
    SPELLS = 3,
};

/* Operations that follow one another on a link. */
struct stream {
    struct probe *probe;
    const struct link *link;
    bpsr_group *group;
    bool echoes;
    size_t bytes; /* Of the next one. */
    uint64_t started, finished;
    struct flight {
        bpsr_op *op;
        size_t bytes;
        int64_t start_ns;
    } flights[IN_FLIGHT];
};

/* One slice is sent, and each flight has another for its echo. */
static void make_memory(struct probe *probe) {
    probe->memory = resize(NULL, IN_FLIGHT + 1, MOST_BYTES);
    /* Noise, so that a link that compresses gains nothing. */
    uint64_t state = (uint64_t)bpsr_clock_ns() | 1;
    for (size_t offset = 0; offset < MOST_BYTES; offset += sizeof state) {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        memcpy(probe->memory + offset, &state, sizeof state);
    }
}

static int open_stream(struct stream *stream) {
    bpsr_job *job = stream->probe->job;
    if (stream->probe->memory == NULL)
        make_memory(stream->probe);
    int status = bpsr_group_create(job, &(int){bpsr_rank(job)}, 1, "probe", &stream->group);
    if (status == 0) {
        stream->group->pin = (struct bpsr_leaning){BPSR_LEAN_ONTO_NODE, stream->link->to};
    }
    return status;
}

static int start_one(struct stream *stream) {
    size_t index = stream->started % IN_FLIGHT;
    struct flight *flight = &stream->flights[index];
    uint8_t *in = stream->probe->memory, *out = in + (index + 1) * MOST_BYTES;
    const bpsr_options *options = BPSR_OPTIONS(.group = stream->group);
    *flight = (struct flight){.bytes = stream->bytes, .start_ns = bpsr_clock_ns()};
    int status = stream->echoes ? bpsr_push_pull(stream->probe->job, in, out, flight->bytes,
                                                 BPSR_UINT8, BPSR_SUM, options, &flight->op)
                                : bpsr_broadcast(stream->probe->job, in, flight->bytes, BPSR_UINT8,
                                                 0, options, &flight->op);
    stream->started += status == 0;
    return status;
}

static int finish_one(struct stream *stream, struct flight *finished) {
    *finished = stream->flights[stream->finished++ % IN_FLIGHT];
    return bpsr_wait(finished->op);
}

/* Fills the link, and waits for the oldest operation. */
static int advance(struct stream *stream, struct flight *finished) {
    while (stream->started - stream->finished < IN_FLIGHT) {
        int status = start_one(stream);
        if (status != 0)
            return status;
    }
    return finish_one(stream, finished);
}

static int close_stream(struct stream *stream, int status) {
    for (struct flight flight; stream->finished < stream->started;) {
        int outcome = finish_one(stream, &flight);
        status = status != 0 ? status : outcome;
    }
    bpsr_group_destroy(stream->group);
    return status;
}

int probe_round_trip(struct probe *probe, struct link *link) {
    struct stream stream = {.probe = probe, .link = link, .echoes = true, .bytes = 8};
    int status = open_stream(&stream);
    int64_t shortest_ns = BPSR_NEVER, end_ns = bpsr_clock_ns() + probe->duration_ns / 2;
    while (status == 0 && stream.started < MOST_PINGS &&
           (stream.started == 0 || bpsr_clock_ns() < end_ns)) {
        struct flight flight;
        if ((status = start_one(&stream)) == 0 && (status = finish_one(&stream, &flight)) == 0)
            shortest_ns = bpsr_min(shortest_ns, bpsr_clock_ns() - flight.start_ns);
    }
    link->round_trip_seconds = status == 0 ? bpsr_seconds(shortest_ns) : 0;
    return close_stream(&stream, status);
}

/* Doubles the operations until they cover the round trip, and lets TCP find the rate. */
static int warm_up(struct stream *stream) {
    int64_t duration_ns = stream->probe->duration_ns;
    int64_t wanted_ns =
        bpsr_max(duration_ns / 32, (int64_t)(4e9 * stream->link->round_trip_seconds));
    int64_t end_ns = bpsr_clock_ns() + duration_ns / 3;
    for (;;) {
        struct flight flight;
        int status = advance(stream, &flight);
        if (status != 0)
            return status;
        int64_t now_ns = bpsr_clock_ns();
        if (flight.bytes < stream->bytes)
            continue;
        if (now_ns - flight.start_ns < wanted_ns && stream->bytes < MOST_BYTES)
            stream->bytes *= 2;
        else if (now_ns >= end_ns)
            return 0;
    }
}

/* The median of three spells, so that one stall of either machine changes nothing. */
static int measure_rate(struct stream *stream, double *rate) {
    double rates[SPELLS] = {0};
    int status = open_stream(stream);
    if (status == 0)
        status = warm_up(stream);
    for (int spell = 0; spell < SPELLS && status == 0; spell++) {
        int64_t start_ns = bpsr_clock_ns(), elapsed_ns = 0;
        size_t count = 0;
        for (struct flight flight;
             status == 0 && (count < IN_FLIGHT || elapsed_ns < stream->probe->duration_ns / SPELLS);
             count++) {
            status = advance(stream, &flight);
            elapsed_ns = bpsr_clock_ns() - start_ns;
        }
        rates[spell] = (double)(count * stream->bytes) / bpsr_seconds(elapsed_ns);
    }
    if (status == 0)
        *rate = fmax(fmin(rates[0], rates[1]), fmin(fmax(rates[0], rates[1]), rates[2]));
    return close_stream(stream, status);
}

int probe_rate(struct probe *probe, struct link *link) {
    return measure_rate(&(struct stream){.probe = probe, .link = link, .bytes = FIRST_BYTES},
                        &link->rate);
}

int probe_echo_rate(struct probe *probe, struct link *link) {
    return measure_rate(
        &(struct stream){.probe = probe, .link = link, .echoes = true, .bytes = FIRST_BYTES},
        &link->echo_rate);
}
