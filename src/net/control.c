#include "net/control.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/host.h"
#include "base/util.h"

void bpsr_application_init(struct bpsr_application *application, enum bpsr_role role,
                           const struct bpsr_settings *settings) {
    *application = (struct bpsr_application){
        .role = role,
        .rank = BPSR_UNSET,
        .size = BPSR_UNSET,
        .local_rank = BPSR_UNSET,
        .local_size = BPSR_UNSET,
        .machine_id = BPSR_UNSET,
        .machine_count = (int32_t)settings->machine_count,
        .server_count = (int32_t)settings->server_count,
        .partition_bytes = (int32_t)bpsr_min(settings->partition_bytes, BPSR_MAX_PARTITION_BYTES),
        .rdma = (int32_t)settings->rdma,
        .process = getpid(),
        /* A daemon serves either kind of job, unless it is told which. */
        .asynchronous = role == BPSR_ROLE_WORKER ? settings->asynchronous == 1
                                                 : (int32_t)settings->asynchronous,
        .share = (int32_t)settings->server_share,
        .host = bpsr_host_id(),
        .name.id = bpsr_name_part(settings->job_id),
    };
    bpsr_host_name(application->host_name, sizeof application->host_name);
}

static void code_optional(struct bpsr_codec *codec, int32_t *field, int32_t least, int32_t most) {
    BPSR_CODE(codec, *field);
    codec->bad |= *field != BPSR_UNSET && (*field < least || *field > most);
}

void bpsr_code_application(struct bpsr_codec *codec, struct bpsr_application *application) {
    BPSR_CODE(codec, application->role);
    codec->bad |= application->role != BPSR_ROLE_WORKER && application->role != BPSR_ROLE_SERVER;
    code_optional(codec, &application->rank, 0, BPSR_MAX_RANKS - 1);
    code_optional(codec, &application->size, 1, BPSR_MAX_RANKS);
    code_optional(codec, &application->local_rank, 0, BPSR_MAX_RANKS - 1);
    code_optional(codec, &application->local_size, 1, BPSR_MAX_RANKS);
    code_optional(codec, &application->machine_id, 0, BPSR_MAX_RANKS - 1);
    code_optional(codec, &application->machine_count, 1, BPSR_MAX_RANKS);
    code_optional(codec, &application->server_count, 0, BPSR_MAX_SERVERS);
    code_optional(codec, &application->partition_bytes, 1, BPSR_MAX_PARTITION_BYTES);
    BPSR_CODE(codec, application->may_serve);
    code_optional(codec, &application->asynchronous, 0, 1);
    code_optional(codec, &application->share, 1, BPSR_LARGEST_SHARE);
    BPSR_CODE(codec, application->process);
    BPSR_CODE(codec, application->machine);
    BPSR_CODE(codec, application->host);
    BPSR_CODE_TEXT(codec, application->host_name);
    BPSR_CODE(codec, application->rdma);
    BPSR_CODE(codec, application->compression);
    bpsr_code_job_name(codec, &application->name);
    BPSR_CODE_TEXT(codec, application->source);
}

void bpsr_code_ticket(struct bpsr_codec *codec, struct bpsr_ticket *ticket) {
    BPSR_CODE(codec, ticket->step);
    BPSR_CODE(codec, ticket->generation);
    BPSR_CODE(codec, ticket->rank);
    BPSR_CODE(codec, ticket->min_size);
    codec->bad |=
        ticket->generation > 0 ? ticket->step < BPSR_NO_STEP : ticket->step != BPSR_NO_STEP;
}

void bpsr_code_seal(struct bpsr_codec *codec, struct bpsr_seal *seal) {
    BPSR_CODE(codec, seal->step);
    BPSR_CODE(codec, seal->number);
    BPSR_CODE(codec, seal->holder);
    BPSR_CODE(codec, seal->behind);
    codec->bad |= seal->step < BPSR_NO_STEP || seal->number == 0 || seal->number > INT32_MAX ||
                  seal->holder >= BPSR_MAX_RANKS || seal->behind >= BPSR_MAX_RANKS;
}

void bpsr_code_roster(struct bpsr_codec *codec, struct bpsr_roster *roster) {
    BPSR_CODE(codec, roster->job);
    BPSR_CODE(codec, roster->team);
    BPSR_CODE(codec, roster->node);
    BPSR_CODE(codec, roster->serves);
    BPSR_CODE(codec, roster->local_rank);
    BPSR_CODE(codec, roster->local_size);
    BPSR_CODE(codec, roster->size);
    BPSR_CODE(codec, roster->machine_count);
    BPSR_CODE(codec, roster->server_count);
    codec->bad |=
        roster->size < 1 || roster->size > BPSR_MAX_RANKS || roster->machine_count > roster->size;
    size_t bytes =
        roster->size * sizeof(uint32_t) + roster->machine_count * sizeof(struct bpsr_host_name);
    if (!codec->writing)
        roster->machine_of = codec->bad ? NULL : calloc(1, bytes);
    codec->lacks_memory = !codec->bad && roster->machine_of == NULL;
    codec->bad |= roster->machine_of == NULL;
    for (uint32_t rank = 0; !codec->bad && rank < roster->size; rank++) {
        BPSR_CODE(codec, roster->machine_of[rank]);
        codec->bad |= roster->machine_of[rank] >= roster->machine_count;
    }
    if (!codec->writing && !codec->bad)
        roster->host_names = (struct bpsr_host_name *)(roster->machine_of + roster->size);
    for (uint32_t machine = 0; !codec->bad && machine < roster->machine_count; machine++) {
        struct bpsr_host_name none = {""};
        BPSR_CODE_TEXT(codec,
                       (roster->host_names != NULL ? &roster->host_names[machine] : &none)->text);
    }
}

void bpsr_fault_blame_rank(struct bpsr_fault *fault, uint32_t rank, const char *host_name) {
    if (fault->is_verdict)
        return;
    fault->culprit = (struct bpsr_node_id){BPSR_NODE_RANK, rank};
    bpsr_fault_reword(fault,
                      "rank %u (%s) was lost while the job had no scheduler: %s; see its log, and "
                      "restart the job",
                      rank, host_name, fault->text);
}

void bpsr_code_service(struct bpsr_codec *codec, struct bpsr_service *service) {
    BPSR_CODE(codec, service->lane_count);
    BPSR_CODE(codec, service->memory_bytes);
    BPSR_CODE(codec, service->endpoint.port);
    BPSR_CODE_TEXT(codec, service->endpoint.host);
    codec->bad |= service->lane_count < 1 || service->lane_count > BPSR_MAX_CORES;
}

void bpsr_code_placement(struct bpsr_codec *codec, struct bpsr_placement *placement) {
    BPSR_CODE(codec, placement->partition_bytes);
    BPSR_CODE(codec, placement->local_lanes);
    BPSR_CODE(codec, placement->sums_locally);
    BPSR_CODE(codec, placement->dials_near);
    BPSR_CODE(codec, placement->wants_rates);
    BPSR_CODE(codec, placement->restores);
    BPSR_CODE(codec, placement->is_repeat);
    BPSR_CODE(codec, placement->lanes_used);
    BPSR_CODE(codec, placement->server_count);
    BPSR_CODE(codec, placement->share_count);
    codec->bad |= placement->local_lanes > BPSR_MAX_CORES || placement->partition_bytes < 1 ||
                  placement->partition_bytes > BPSR_MAX_PARTITION_BYTES ||
                  placement->share_count < 1 ||
                  placement->share_count > BPSR_MAX_RANKS + BPSR_MAX_SERVERS;
    if (!codec->writing)
        placement->shares =
            codec->bad ? NULL : calloc(placement->share_count, sizeof(struct bpsr_share));
    codec->lacks_memory = !codec->bad && placement->shares == NULL;
    codec->bad |= placement->shares == NULL;
    bool has_weight = false;
    for (uint32_t i = 0; !codec->bad && i < placement->share_count; i++) {
        struct bpsr_share *share = &placement->shares[i];
        BPSR_CODE(codec, share->node);
        BPSR_CODE(codec, share->machine);
        BPSR_CODE(codec, share->weight);
        BPSR_CODE(codec, share->first_lane);
        BPSR_CODE(codec, share->serves);
        BPSR_CODE(codec, share->speed);
        bpsr_code_service(codec, &share->service);
        codec->bad |= share->first_lane == 0 || share->first_lane > INT32_MAX ||
                      (i > 0 && share->machine < share[-1].machine);
        has_weight |= share->weight > 0;
    }
    codec->bad |= !has_weight;
}

void bpsr_code_standing(struct bpsr_codec *codec, struct bpsr_standing *standing) {
    BPSR_CODE(codec, standing->job);
    BPSR_CODE(codec, standing->scheduler);
    BPSR_CODE(codec, standing->node);
    BPSR_CODE(codec, standing->team);
    codec->bad |= standing->node >= BPSR_MAX_RANKS + BPSR_MAX_SERVERS;
}

void bpsr_code_progress(struct bpsr_codec *codec, struct bpsr_progress *progress) {
    uint32_t is_elastic = progress->seal.number != 0;
    BPSR_CODE(codec, progress->epoch);
    BPSR_CODE(codec, progress->cores);
    BPSR_CODE(codec, progress->lacks_restoring);
    BPSR_CODE(codec, progress->has_lost_lanes);
    BPSR_CODE(codec, progress->has_left);
    BPSR_CODE(codec, is_elastic);
    if (is_elastic)
        bpsr_code_seal(codec, &progress->seal);
    codec->bad |= progress->epoch == 0 || progress->cores < 1 || progress->cores > BPSR_MAX_CORES;
}
