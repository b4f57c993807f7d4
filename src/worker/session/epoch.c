#include "worker/session/epoch.h"

#include "worker/job.h"

static void tell(bpsr_job *job, enum bpsr_frame_kind kind) {
    bpsr_member_send(&job->member, &(struct bpsr_frame){.kind = kind, .index = job->epoch.number},
                     NULL);
}

/* ---- Starting ---- */

static bool on_placement(bpsr_job *job, uint32_t number, struct bpsr_codec *body) {
    struct bpsr_epoch *epoch = &job->epoch;
    struct bpsr_placement placement = {0};
    bpsr_code_placement(body, &placement);
    bool good = !body->bad && bpsr_lanes_dial(&job->lanes, &job->roster, &placement, number);
    epoch->placed_servers = placement.server_count;
    epoch->placed_embedded_servers = 0;
    epoch->serves = false;
    for (uint32_t i = 0; good && i < placement.share_count; i++) {
        epoch->serves |= placement.shares[i].node == job->roster.node;
        epoch->placed_embedded_servers += placement.shares[i].node < job->roster.size;
    }
    if (placement.local_lanes == 0 || job->seating.count == 1)
        bpsr_server_stop(&job->local_server);
    free(placement.shares);
    return good;
}

static void become_steady(bpsr_job *job) {
    struct bpsr_epoch *epoch = &job->epoch;
    epoch->state = BPSR_EPOCH_STEADY;
    bpsr_turns_resume(job);
    bpsr_session_run(job);
}

static void publish(bpsr_job *job) {
    struct bpsr_epoch *epoch = &job->epoch;
    epoch->said_slowed = false;
    epoch->servers = epoch->placed_servers;
    epoch->embedded_servers = epoch->placed_embedded_servers;
    epoch->partition_bytes = job->lanes.plan.partition_bytes;
    epoch->count++;
}

static bool on_start(bpsr_job *job, const struct bpsr_frame *frame) {
    struct bpsr_epoch *epoch = &job->epoch;
    bool measures = frame->value & BPSR_START_MEASURES;
    if (!bpsr_lanes_start(&job->lanes, frame->index, !measures) ||
        (epoch->serves && !bpsr_server_start(&job->server, frame->index)) ||
        (!job->local_server.stopping && !bpsr_server_start(&job->local_server, frame->index)))
        return false;
    epoch->number = frame->index;
    if (job->member.reported)
        return true;
    if (measures) {
        epoch->state = BPSR_EPOCH_MEASURING;
        bpsr_turns_pause(job);
    } else if (epoch->count > 0) {
        epoch->state = BPSR_EPOCH_RESUMING;
        bpsr_lanes_fence(&job->lanes, BPSR_FENCE_RESUME);
    } else {
        publish(job);
        become_steady(job);
    }
    return true;
}

/* ---- Measuring: a push-pull of zeros with one node ---- */

static void probe_ended(struct bpsr_op *probe) {
    bpsr_job *job = probe->job;
    int64_t taken_ns = job->member.core->now_ns - probe->arrived_ns;
    free(probe->out);
    if (probe->status != 0) {
        bpsr_member_report(&job->member, BPSR_NO_NODE,
                           probe->fault != NULL ? probe->fault : &bpsr_no_memory);
        return;
    }
    bpsr_member_send(&job->member,
                     &(struct bpsr_frame){
                         .kind = BPSR_FRAME_MEASURED,
                         .index = (uint32_t)(job->lanes.round_trip_ns / BPSR_MICROSECOND),
                         .value = (uint32_t)bpsr_clamp(taken_ns / BPSR_MICROSECOND, 1, UINT32_MAX)},
                     NULL);
}

static bool on_measure(bpsr_job *job, const struct bpsr_frame *frame) {
    size_t count = frame->index / sizeof(float);
    if (count == 0 || frame->index > BPSR_LARGEST_PROBE_BYTES || job->turns.running > 0)
        return false;
    void *zeros = calloc(count, sizeof(float));
    struct bpsr_op *probe = zeros != NULL ? bpsr_pipeline_new_own(job, probe_ended) : NULL;
    if (probe == NULL) {
        free(zeros);
        bpsr_member_report_no_memory(&job->member);
        return true;
    }
    probe->description = (struct bpsr_description){.count = count,
                                                   .collective = BPSR_COLLECTIVE_PUSH_PULL,
                                                   .type = BPSR_FLOAT32,
                                                   .rule = BPSR_SUM};
    bpsr_text_copy(probe->name, sizeof probe->name, "the measuring of a server");
    probe->in = probe->out = zeros;
    probe->count = count;
    probe->bytes = count * sizeof(float);
    probe->id = probe->address = frame->slot;
    probe->is_probe = probe->is_pinned = true;
    probe->pinned_node = frame->value;
    probe->arrived_ns = job->member.core->now_ns;
    bpsr_turns_request(probe);
    return true;
}

/* ---- Ending ---- */

static void pause_operations(bpsr_job *job) {
    job->epoch.state = BPSR_EPOCH_STOPPING;
    bpsr_server_expect_lanes(&job->server);
    bpsr_server_expect_lanes(&job->local_server);
    bpsr_turns_pause(job);
    bpsr_lanes_fence(&job->lanes, BPSR_FENCE_STOP);
}

void bpsr_epoch_advance(bpsr_job *job) {
    struct bpsr_epoch *epoch = &job->epoch;
    if (job->fault.status != 0 || job->member.reported || job->lanes.stations_at_fence > 0)
        return;
    if (epoch->state == BPSR_EPOCH_STOPPING)
        epoch->state = BPSR_EPOCH_DRAINING;
    if (epoch->state == BPSR_EPOCH_DRAINING && job->turns.running == 0) {
        epoch->state = BPSR_EPOCH_HANDING_OVER;
        bpsr_lanes_fence(&job->lanes, BPSR_FENCE_HAND_OVER);
    } else if (epoch->state == BPSR_EPOCH_HANDING_OVER) {
        epoch->state = BPSR_EPOCH_CLOSING;
        bpsr_lanes_close(&job->lanes, false);
    } else if (epoch->state == BPSR_EPOCH_CLOSING && job->lanes.stations_open == 0) {
        epoch->state = BPSR_EPOCH_BETWEEN;
        bpsr_lanes_clear(&job->lanes);
        tell(job, BPSR_FRAME_DRAINED);
    } else if (epoch->state == BPSR_EPOCH_RESUMING) {
        publish(job);
        tell(job, BPSR_FRAME_READY);
        become_steady(job);
    }
}

void bpsr_epoch_note_slowed(bpsr_job *job) {
    struct bpsr_epoch *epoch = &job->epoch;
    if (job->roster.node != 0 || epoch->state != BPSR_EPOCH_STEADY || epoch->said_slowed ||
        job->leaving)
        return;
    epoch->said_slowed = true;
    tell(job, BPSR_FRAME_SLOWED);
}

bool bpsr_epoch_frame(bpsr_job *job, const struct bpsr_frame *frame, struct bpsr_codec *body) {
    struct bpsr_epoch *epoch = &job->epoch;
    switch (frame->kind) {
    case BPSR_FRAME_SERVE:
        if (epoch->state != BPSR_EPOCH_BETWEEN || job->roster.size == 0 ||
            job->server.shard_count > 0)
            return false;
        job->server.may_take_any_port = true;
        bpsr_server_serve(&job->server, &job->roster);
        return true;
    case BPSR_FRAME_PLACEMENT:
        return epoch->state == BPSR_EPOCH_BETWEEN && on_placement(job, frame->index, body);
    case BPSR_FRAME_START:
        return epoch->state == BPSR_EPOCH_BETWEEN && on_start(job, frame);
    case BPSR_FRAME_MEASURE:
        return epoch->state == BPSR_EPOCH_MEASURING && on_measure(job, frame);
    case BPSR_FRAME_PROPOSE:
        if (epoch->state != BPSR_EPOCH_STEADY)
            return false;
        /* Otherwise its LEAVE is the answer. */
        if (!job->leaving) {
            epoch->state = BPSR_EPOCH_PROPOSED;
            tell(job, BPSR_FRAME_READY);
        }
        return true;
    case BPSR_FRAME_WITHDRAW:
        if (epoch->state == BPSR_EPOCH_PROPOSED)
            become_steady(job);
        return epoch->state == BPSR_EPOCH_STEADY;
    case BPSR_FRAME_PAUSE:
        if (epoch->state != BPSR_EPOCH_PROPOSED && epoch->state != BPSR_EPOCH_MEASURING)
            return false;
        pause_operations(job);
        return true;
    default:
        return false;
    }
}
