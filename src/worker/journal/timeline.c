#include "worker/journal/timeline.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "reactor/output.h"
#include "worker/objects/group.h"

enum {
    MOST_EVENTS = 1 << 21,
    EVENTS_AT_ONCE = 2048,
    PATH_BYTES = PATH_MAX + 64,
};

#define WHOLE_OPERATION UINT64_MAX

struct bpsr_traced_name {
    char text[BPSR_SHOWN_NAME_BYTES + 32];
    /* Viewers need the events of one track to nest, so calls that overlap get their own. */
    uint32_t in_flight, next_track;
    bool is_in_window, has_left_window; /* A join starts counts again, but not the window. */
};

struct bpsr_event {
    const char *stage; /* NULL for an operation that succeeded. */
    uint64_t key, call;
    int64_t begun_ns, ended_ns;
    uint32_t series, track;
};

/* ---- Recording ---- */

/* Makes room for index in an array, with zeros. NULL if it can't, and the timeline then ends. */
static void *grown(struct bpsr_timeline *timeline, void *array, size_t *capacity, size_t index,
                   size_t element_bytes) {
    bpsr_timeline_wait(timeline);
    if (index < *capacity)
        return array;
    size_t larger = (size_t)bpsr_min(2 * (int64_t)index + 64, MOST_EVENTS);
    char *moved = index < MOST_EVENTS ? realloc(array, larger * element_bytes) : NULL;
    if (moved == NULL) {
        timeline->is_cut_short = true;
        return NULL;
    }
    memset(moved + *capacity * element_bytes, 0, (larger - *capacity) * element_bytes);
    *capacity = larger;
    return moved;
}

static void add_event(struct bpsr_timeline *timeline, const struct bpsr_op *op, const char *stage,
                      uint64_t key, int64_t begun_ns, int64_t ended_ns) {
    struct bpsr_event *events = grown(timeline, timeline->events, &timeline->event_capacity,
                                      timeline->event_count, sizeof *events);
    if (events == NULL)
        return;
    timeline->events = events;
    events[timeline->event_count++] = (struct bpsr_event){
        stage, key, op->call, begun_ns, bpsr_max(begun_ns, ended_ns), op->series, op->track};
}

static void trace(struct bpsr_timeline *timeline, struct bpsr_op *op) {
    struct bpsr_traced_name *names =
        grown(timeline, timeline->names, &timeline->name_capacity, op->series, sizeof *names);
    if (names == NULL)
        return;
    timeline->names = names;
    struct bpsr_traced_name *name = &names[op->series];
    if (op->matching == BPSR_MATCH_COLLECTIVE)
        snprintf(name->text, sizeof name->text, "Comm.%s",
                 op->is_transient      ? "transient"
                 : op->name[0] != '\0' ? op->name
                                       : "unnamed");
    else if (op->matching == BPSR_MATCH_JOIN)
        snprintf(name->text, sizeof name->text, "Comm.join");
    else
        snprintf(name->text, sizeof name->text, "Comm.%s.%d.tag.%" PRId64,
                 op->matching == BPSR_MATCH_SEND ? "send.to" : "receive.from", op->peer, op->tag);
    if (op->group != NULL)
        bpsr_text_append(name->text, sizeof name->text, "@%04x", (uint16_t)op->group->id.low);
    if (name->in_flight++ == 0)
        name->next_track = 0;
    op->track = name->next_track++;
    op->is_traced = true;
    timeline->operations_in_flight++;
    timeline->names_in_window += !name->is_in_window;
    name->is_in_window = true;
}

void bpsr_timeline_begin(struct bpsr_timeline *timeline, struct bpsr_op *op) {
    bool has_left =
        op->series < timeline->name_capacity && timeline->names[op->series].has_left_window;
    if (timeline->recording && !timeline->is_cut_short && !has_left &&
        op->call >= (uint64_t)timeline->settings->trace_first &&
        op->call <= (uint64_t)timeline->settings->trace_last)
        trace(timeline, op);
}

const char *bpsr_timeline_stage_name(const struct bpsr_partition *partition) {
    static const char *const names[BPSR_STAGE_DONE] = {
        [BPSR_STAGE_COPY] = "COPY",
        [BPSR_STAGE_WITHIN_MACHINE] = "REDUCE",
        [BPSR_STAGE_LOCAL_SUM] = "REDUCE",
        [BPSR_STAGE_PUSH_PULL] = "PULL",
        [BPSR_STAGE_ENCODE] = "COMPRESS",
        [BPSR_STAGE_DECODE] = "DECOMPRESS",
        [BPSR_STAGE_LOCAL_SPREAD] = "BROADCAST",
    };
    return names[partition->stage];
}

void bpsr_timeline_add_stage(struct bpsr_timeline *timeline, const struct bpsr_partition *partition,
                             int64_t now_ns) {
    if (!timeline->recording)
        return;
    const struct bpsr_op *op = partition->op;
    uint64_t key = bpsr_partition_key(partition);
    int64_t begun_ns = partition->begun_ns;
    if (partition->stage == BPSR_STAGE_PUSH_PULL && partition->pushed > 0) {
        /* Each core reads its clock once a turn, so theirs may lag one another. */
        int64_t first_ns = bpsr_clamp(partition->first_push_ns, begun_ns, now_ns);
        int64_t last_ns = bpsr_clamp(partition->last_push_ns, first_ns, now_ns);
        add_event(timeline, op, "COORDINATE_PUSH", key, begun_ns, first_ns);
        add_event(timeline, op, "PUSH", key, first_ns, last_ns);
        begun_ns = last_ns;
    }
    add_event(timeline, op, bpsr_timeline_stage_name(partition), key, begun_ns, now_ns);
}

void bpsr_timeline_add_step(struct bpsr_timeline *timeline, const struct bpsr_op *op,
                            const char *name, uint32_t number, int64_t begun_ns, int64_t now_ns) {
    if (timeline->recording)
        add_event(timeline, op, name, ((uint64_t)op->series << 16) + number, begun_ns, now_ns);
}

void bpsr_timeline_add_unfinished(struct bpsr_timeline *timeline, struct bpsr_op *op,
                                  int64_t now_ns) {
    if (!op->is_traced && op->call > 0)
        trace(timeline, op);
    if (op->is_traced)
        add_event(timeline, op, "unfinished", WHOLE_OPERATION, op->arrived_ns, now_ns);
}

bool bpsr_timeline_end(struct bpsr_timeline *timeline, const struct bpsr_op *op, int64_t now_ns) {
    if (!timeline->recording || !op->is_traced)
        return false;
    struct bpsr_traced_name *name = &timeline->names[op->series];
    add_event(timeline, op, op->status == 0 ? NULL : "failed", WHOLE_OPERATION, op->arrived_ns,
              now_ns);
    name->in_flight--;
    if (op->call == (uint64_t)timeline->settings->trace_last && name->is_in_window) {
        name->is_in_window = false;
        name->has_left_window = true;
        timeline->names_in_window--;
    }
    timeline->operations_in_flight--;
    /* Names may enter later, and each time all is written again; so only once that has doubled. */
    return timeline->operations_in_flight == 0 &&
           (timeline->names_in_window == 0 || timeline->is_cut_short) &&
           timeline->event_count >= 2 * timeline->events_written;
}

/* ---- Writing ---- */

static void print_event(FILE *out, const struct bpsr_timeline *timeline,
                        const struct bpsr_event *event) {
    const char *process = timeline->names[event->series].text;
    bool is_whole = event->key == WHOLE_OPERATION;
    char name[sizeof timeline->names->text + 32], track[48] = "total";
    snprintf(name, sizeof name, "%s%s%s", process, is_whole ? "" : ".",
             is_whole ? "" : event->stage);
    if (!is_whole)
        snprintf(track, sizeof track, "%" PRIu64, event->key);
    if (event->track > 0)
        bpsr_text_append(track, sizeof track, " (%u)", event->track + 1);
    int64_t begun_us = (event->begun_ns + timeline->unix_offset_ns) / BPSR_MICROSECOND;
    int64_t ended_us = (event->ended_ns + timeline->unix_offset_ns) / BPSR_MICROSECOND;
    fprintf(out,
            "{\"ph\": \"X\", \"cat\": \"Comm\", \"ts\": %" PRId64 ", \"dur\": %" PRId64
            ", \"tid\": \"%s\", \"pid\": ",
            begun_us, ended_us - begun_us, track);
    bpsr_text_print_quoted(out, process);
    fputs(", \"name\": ", out);
    bpsr_text_print_quoted(out, name);
    fputs(", \"args\": {\"name\": ", out);
    bpsr_text_print_quoted(out, process);
    fprintf(out, ", \"step\": %" PRIu64, event->call);
    if (is_whole && event->stage != NULL)
        fprintf(out, ", \"outcome\": \"%s\"", event->stage);
    fputs("}}", out);
}

static bool write_all(int fd, const char *text, size_t length) {
    for (ssize_t written; length > 0; text += written, length -= (size_t)written) {
        if ((written = write(fd, text, length)) < 0)
            return false;
    }
    return true;
}

/* Not through a FILE on the descriptor, whose buffer a forked child would flush a second time. */
static bool write_events(const struct bpsr_timeline *timeline, const int fds[2]) {
    bool written = true;
    for (size_t next = 0; written && next <= timeline->event_count;) {
        char *text = NULL;
        size_t length = 0;
        FILE *out = open_memstream(&text, &length);
        if (out == NULL)
            return false;
        if (next == 0)
            fputs("{\"displayTimeUnit\": \"ms\", \"traceEvents\": [", out);
        for (size_t end = next + EVENTS_AT_ONCE; next < end && next < timeline->event_count;
             next++) {
            fputs(next > 0 ? ",\n" : "\n", out);
            print_event(out, timeline, &timeline->events[next]);
        }
        if (next == timeline->event_count) {
            fputs("\n]}\n", out);
            next++;
        }
        written =
            fclose(out) == 0 && write_all(fds[0], text, length) && write_all(fds[1], text, length);
        free(text);
    }
    return written;
}

static const char *remark(const struct bpsr_timeline *timeline) {
    if (timeline->event_count == 0)
        return "; it is empty, since no name reached BYTEPS_TRACE_START_STEP";
    return timeline->is_cut_short ? "; it was too long, and lacks its end" : "";
}

/* BytePS's LOCAL-RANK/comm.json is one path for all machines that share the folder. So it is
 * machine 0's, and the others have folders of their own, to which they link from there if it is
 * free, as it stays on a disk of their own. */
static struct bpsr_folder folder_for_byteps(const struct bpsr_timeline *timeline, const char *run) {
    char local_rank[16], machine[32], path[PATH_BYTES], target[96];
    snprintf(local_rank, sizeof local_rank, "%u", timeline->local_rank);
    struct bpsr_folder usual = bpsr_output_within(run, local_rank);
    if (timeline->machine == 0)
        return usual;
    snprintf(machine, sizeof machine, "machine-%u", timeline->machine);
    snprintf(path, sizeof path, "%s/comm.json", usual.path);
    snprintf(target, sizeof target, "../%s/%s/comm.json", machine, local_rank);
    (void)!symlink(target, path);
    return bpsr_output_within(bpsr_output_within(run, machine).path, local_rank);
}

/* Through drafts, so that a reader never sees half a file. */
static void *write_files(void *argument) {
    const struct bpsr_timeline *timeline = argument;
    char paths[2][PATH_BYTES], drafts[2][PATH_BYTES];
    int fds[2], error = 0;
    struct bpsr_folder run = bpsr_output_of_run(timeline->folder, "timeline", timeline->run);
    snprintf(paths[0], PATH_BYTES, "%s/rank-%u.json", run.path, timeline->rank);
    snprintf(paths[1], PATH_BYTES, "%s/comm.json", folder_for_byteps(timeline, run.path).path);
    for (int i = 0; i < 2; i++) {
        snprintf(drafts[i], PATH_BYTES, "%s/.rank-%u.%d", run.path, timeline->rank, i);
        if ((fds[i] = open(drafts[i], O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)) < 0)
            error = errno;
    }
    if (error == 0 && !write_events(timeline, fds))
        error = errno;
    for (int i = 0; i < 2; i++) {
        if (fds[i] >= 0 && (close(fds[i]) != 0 || (error == 0 && rename(drafts[i], paths[i]) != 0)))
            error = errno;
        unlink(drafts[i]);
    }
    if (error == 0)
        bpsr_log(timeline->log, BPSR_LOG_NOTICE,
                 "Local rank %u: communication traces output done! See %s%s", timeline->local_rank,
                 paths[0], remark(timeline));
    else
        bpsr_log(timeline->log, BPSR_LOG_WARNING,
                 "can't write the timeline in %s: %s; check BYTEPS_TRACE_DIR", timeline->folder,
                 bpsr_errno_text(error));
    return NULL;
}

void bpsr_timeline_write(struct bpsr_timeline *timeline, const struct bpsr_roster *roster,
                         const struct bpsr_log *log) {
    if (timeline->log != NULL && timeline->events_written == timeline->event_count)
        return;
    bpsr_timeline_wait(timeline);
    timeline->events_written = timeline->event_count;
    timeline->run = roster->job;
    timeline->machine = roster->machine_of[roster->node];
    timeline->rank = roster->node;
    timeline->local_rank = roster->local_rank;
    timeline->log = log;
    timeline->has_writer = timeline->event_count > EVENTS_AT_ONCE &&
                           bpsr_thread_start(&timeline->writer, write_files, timeline) == 0;
    if (!timeline->has_writer)
        write_files(timeline);
}

void bpsr_timeline_wait(struct bpsr_timeline *timeline) {
    if (timeline->has_writer)
        pthread_join(timeline->writer, NULL);
    timeline->has_writer = false;
}

/* ---- Its life ---- */

static bool make_folder(const char *path) {
    char parent[BPSR_PATH_BYTES];
    for (const char *slash = strchr(path + 1, '/'); slash != NULL; slash = strchr(slash + 1, '/')) {
        bpsr_text_copy(parent, (size_t)(slash - path) + 1, path);
        mkdir(parent, 0777);
    }
    snprintf(parent, sizeof parent, "%.1020s/.", path);
    return (mkdir(path, 0777) == 0 || errno == EEXIST) && access(parent, W_OK) == 0;
}

int bpsr_timeline_init(struct bpsr_timeline *timeline, const struct bpsr_settings *settings,
                       int64_t unix_offset_ns, struct bpsr_fault *fault) {
    *timeline = (struct bpsr_timeline){
        .settings = settings, .unix_offset_ns = unix_offset_ns, .recording = settings->trace_on};
    if (!timeline->recording)
        return 0;
    if (settings->trace_last < settings->trace_first)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "BYTEPS_TRACE_END_STEP is %" PRId64
                         ", but it can't be below BYTEPS_TRACE_START_STEP, which is %" PRId64,
                         settings->trace_last, settings->trace_first);
    if (!make_folder(settings->trace_dir) ||
        (timeline->folder = realpath(settings->trace_dir, NULL)) == NULL)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "can't write the timeline in %.400s: %s; check BYTEPS_TRACE_DIR",
                         settings->trace_dir, bpsr_errno_text(errno));
    return 0;
}

void bpsr_timeline_destroy(struct bpsr_timeline *timeline) {
    bpsr_timeline_wait(timeline);
    free(timeline->folder);
    free(timeline->names);
    free(timeline->events);
}
