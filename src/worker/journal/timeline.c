#include "worker/journal/timeline.h"

#include <errno.h>
#include <inttypes.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/json.h"
#include "base/log.h"
#include "base/text.h"
#include "base/util.h"

enum {
    MOST_EVENTS = 1 << 21,
    NAME_BYTES = 256,
    MOST_EVENT_BYTES = 8 * NAME_BYTES, /* It has its name three times, perhaps escaped. */
    BRIEF_SECONDS = 3,
};

#define WHOLE_CALL UINT32_MAX

struct name {
    struct bpsr_map_node by_series;
    char text[NAME_BYTES];
    /* Viewers need the events of one track to nest, so calls that overlap get their own. */
    uint32_t in_flight, next_track;
    bool has_left_window; /* A join starts counts again, but not the window. */
};

struct bpsr_event {
    const char *name, *stage; /* For a whole call, the stage is its outcome. */
    struct bpsr_traced_call call;
    uint32_t partition;
    int64_t begun_ns, ended_ns;
};

/* ---- Recording ---- */

static struct name *find_name(const struct bpsr_timeline *timeline, uint32_t series) {
    struct bpsr_map_node *node = bpsr_map_find(&timeline->names, (struct bpsr_id){.low = series});
    return node != NULL ? BPSR_CONTAINER(node, struct name, by_series) : NULL;
}

bool bpsr_timeline_wants(const struct bpsr_timeline *timeline, struct bpsr_traced_call call) {
    if (!timeline->recording || timeline->is_cut_short ||
        call.call < (uint64_t)timeline->settings->trace_first ||
        call.call > (uint64_t)timeline->settings->trace_last)
        return false;
    const struct name *name = find_name(timeline, call.series);
    return name == NULL || !name->has_left_window;
}

bool bpsr_timeline_begin(struct bpsr_timeline *timeline, struct bpsr_traced_call *call,
                         const char *text) {
    struct name *name = find_name(timeline, call->series);
    if (name == NULL) {
        if ((name = calloc(1, sizeof *name)) == NULL) {
            timeline->is_cut_short = true;
            return false;
        }
        name->by_series.id.low = call->series;
        bpsr_text_format(name->text, sizeof name->text, "Comm.%s", text);
        bpsr_map_insert(&timeline->names, &name->by_series);
        timeline->names_in_window++;
    }
    if (name->in_flight++ == 0)
        name->next_track = 0;
    call->track = name->next_track++;
    timeline->calls_in_flight++;
    return true;
}

void bpsr_timeline_add(struct bpsr_timeline *timeline, struct bpsr_traced_call call,
                       const char *stage, uint32_t partition, int64_t begun_ns, int64_t ended_ns) {
    if (timeline->event_count == MOST_EVENTS)
        timeline->is_cut_short = true;
    else if (timeline->recording)
        timeline->events[timeline->event_count++] = (struct bpsr_event){
            find_name(timeline, call.series)->text, stage, call, partition, begun_ns, ended_ns};
}

bool bpsr_timeline_end(struct bpsr_timeline *timeline, struct bpsr_traced_call call,
                       const char *outcome, int64_t begun_ns, int64_t ended_ns) {
    struct name *name = find_name(timeline, call.series);
    bpsr_timeline_add(timeline, call, outcome, WHOLE_CALL, begun_ns, ended_ns);
    name->in_flight--;
    timeline->calls_in_flight--;
    if (call.call == (uint64_t)timeline->settings->trace_last && !name->has_left_window) {
        name->has_left_window = true;
        timeline->names_in_window--;
    }
    /* Names may enter later, and each time all is written again; so only once that has doubled. */
    return timeline->recording && timeline->calls_in_flight == 0 &&
           (timeline->names_in_window == 0 || timeline->is_cut_short) &&
           (int64_t)timeline->event_count >= 2 * timeline->events_to_write;
}

void bpsr_timeline_write(struct bpsr_timeline *timeline, struct bpsr_output_rank rank) {
    if (timeline->events_to_write < 0)
        timeline->rank = rank;
    timeline->events_to_write = (int64_t)timeline->event_count;
    eventfd_write(timeline->doorbell, 1);
}

static void stop(struct bpsr_timeline *timeline, int64_t now_ns) {
    timeline->recording = false;
    timeline->finished_ns = now_ns;
    eventfd_write(timeline->doorbell, 1);
}

void bpsr_timeline_finish(struct bpsr_timeline *timeline, struct bpsr_output_rank rank,
                          int64_t now_ns) {
    bpsr_timeline_write(timeline, rank);
    stop(timeline, now_ns);
}

/* ---- The writer ---- */

static json_t *json_of_event(const struct bpsr_event *event, int64_t unix_offset_ns) {
    bool is_whole = event->partition == WHOLE_CALL;
    char name[NAME_BYTES + 32], track[48] = "total";
    bpsr_text_copy(name, sizeof name, event->name);
    if (!is_whole) {
        bpsr_text_append(name, sizeof name, ".%s", event->stage);
        bpsr_text_format(track, sizeof track, "%" PRIu64,
                         bpsr_timeline_key(event->call.series, event->partition));
    }
    if (event->call.track > 0)
        bpsr_text_append(track, sizeof track, " (%u)", event->call.track + 1);
    json_int_t begun_us = (event->begun_ns + unix_offset_ns) / BPSR_MICROSECOND;
    json_int_t ended_us = (event->ended_ns + unix_offset_ns) / BPSR_MICROSECOND;

    json_t *json = json_pack("{ss ss}", "ph", "X", "cat", "Comm"), *arguments = json_object();
    bpsr_json_set(&arguments, "name", bpsr_json_text(event->name));
    bpsr_json_set(&arguments, "step", bpsr_json_count(event->call.call));
    if (is_whole && event->stage != NULL)
        bpsr_json_set(&arguments, "outcome", json_string(event->stage));
    bpsr_json_set(&json, "ts", json_integer(begun_us));
    bpsr_json_set(&json, "dur", json_integer(bpsr_max(ended_us - begun_us, 0)));
    bpsr_json_set(&json, "tid", json_string(track));
    bpsr_json_set(&json, "pid", bpsr_json_text(event->name));
    bpsr_json_set(&json, "name", bpsr_json_text(name));
    bpsr_json_set(&json, "args", arguments);
    return json;
}

/* One event at a time, so that a long document is never in memory. Returns 0 or an errno value. */
static int write_events(const struct bpsr_timeline *timeline, int64_t count,
                        struct bpsr_output_trace *files) {
    bpsr_output_trace_add(files, "{\"displayTimeUnit\": \"ms\", \"traceEvents\": [");
    for (int64_t i = 0; i < count && files->error == 0; i++) {
        char text[MOST_EVENT_BYTES];
        json_t *json = json_of_event(&timeline->events[i], timeline->unix_offset_ns);
        size_t length = json_dumpb(json, text, sizeof text - 1, 0);
        json_decref(json);
        if (length == 0 || length >= sizeof text)
            files->error = ENOMEM;
        text[files->error == 0 ? length : 0] = '\0';
        bpsr_output_trace_add(files, i > 0 ? ",\n" : "\n");
        bpsr_output_trace_add(files, text);
    }
    bpsr_output_trace_add(files, "\n]}\n");
    return bpsr_output_trace_close(files);
}

static void write_files(const struct bpsr_timeline *timeline, int64_t count) {
    struct bpsr_log log = bpsr_log_for(timeline->settings, "bpsr");
    struct bpsr_output_trace files;
    bpsr_output_trace_open(&files, timeline->folder, timeline->rank);
    int error = write_events(timeline, count, &files);
    const char *remark = timeline->is_cut_short ? "; it was too long, and lacks its end" : "";
    if (count == 0)
        remark = "; it is empty, since no name reached BYTEPS_TRACE_START_STEP";
    if (error == 0)
        bpsr_log(&log, BPSR_LOG_NOTICE, "Local rank %u: communication traces output done! See %s%s",
                 timeline->rank.local_rank, files.paths[0], remark);
    else
        bpsr_log(&log, BPSR_LOG_WARNING,
                 "can't write the timeline in %s: %s; check BYTEPS_TRACE_DIR", timeline->folder,
                 bpsr_errno_text(error));
}

static void *run_writer(void *argument) {
    struct bpsr_timeline *timeline = argument;
    pthread_setname_np(pthread_self(), "bpsr-timeline");
    int64_t written = -1;
    for (bool is_last = false; !is_last;) {
        eventfd_read(timeline->doorbell, &(eventfd_t){0});
        is_last = timeline->finished_ns != 0;
        if (timeline->events_to_write != written)
            write_files(timeline, written = timeline->events_to_write);
    }
    bpsr_gate_open(&timeline->written);
    return NULL;
}

/* ---- Callers' threads ---- */

int bpsr_timeline_init(struct bpsr_timeline *timeline, const struct bpsr_settings *settings,
                       struct bpsr_fault *fault) {
    *timeline = (struct bpsr_timeline){.settings = settings, .events_to_write = -1};
    if (!settings->trace_on)
        return 0;
    if (settings->trace_last < settings->trace_first)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "BYTEPS_TRACE_END_STEP is %" PRId64
                         ", but it can't be below BYTEPS_TRACE_START_STEP, which is %" PRId64,
                         settings->trace_last, settings->trace_first);
    if ((timeline->folder = bpsr_output_prepare(settings->trace_dir)) == NULL)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "can't write the timeline in %.400s: %s; check BYTEPS_TRACE_DIR",
                         settings->trace_dir, bpsr_errno_text(errno));
    bpsr_map_init(&timeline->names);
    timeline->unix_offset_ns = bpsr_clock_unix_offset_ns();
    /* Only the pages that events reach take memory. */
    timeline->events = malloc(MOST_EVENTS * sizeof *timeline->events);
    timeline->doorbell = eventfd(0, EFD_CLOEXEC);
    int error = timeline->events == NULL || timeline->doorbell < 0
                    ? errno
                    : bpsr_thread_start(&timeline->writer, run_writer, timeline);
    timeline->has_writer = timeline->recording = error == 0;
    if (error == 0)
        return 0;
    return bpsr_fail(fault, BPSR_ERR_RESOURCE,
                     "can't start the timeline: %s; unset BYTEPS_TRACE_ON", bpsr_errno_text(error));
}

void bpsr_timeline_wait(struct bpsr_timeline *timeline) {
    if (timeline->finished_ns == 0)
        return;
    bpsr_gate_wait(&timeline->written, BPSR_NEVER);
    if (atomic_exchange(&timeline->has_writer, false))
        pthread_join(timeline->writer, NULL);
}

void bpsr_timeline_wait_briefly(const struct bpsr_timeline *timeline) {
    struct bpsr_gate *written = (struct bpsr_gate *)&timeline->written;
    if (timeline->finished_ns != 0)
        bpsr_gate_wait(written, timeline->finished_ns + BRIEF_SECONDS * BPSR_SECOND);
}

static void free_name(struct bpsr_map_node *node) {
    free(BPSR_CONTAINER(node, struct name, by_series));
}

void bpsr_timeline_destroy(struct bpsr_timeline *timeline) {
    if (timeline->folder == NULL)
        return;
    if (timeline->has_writer) {
        stop(timeline, bpsr_clock_ns());
        pthread_join(timeline->writer, NULL);
    }
    if (timeline->doorbell >= 0)
        close(timeline->doorbell);
    bpsr_map_destroy(&timeline->names, free_name);
    free(timeline->events);
    free(timeline->folder);
}
