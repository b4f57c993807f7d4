/* A real scheduler, server or worker, whose peers do what the input says: in the handshake, in
 * frames, and in shared memory. Once they have gone, the node must end, and leak nothing.
 *
 * The job has ranks 0 and 1 on one machine, rank 2 on another, and one server. The worker is rank
 * 0: it sums, is its machine's relay to the server, and has rank 1 as its relay to rank 2. The
 * input picks the node, whether the job is elastic and how far an honest start gets, and is then a
 * list of moves. Where it gives zeros, a move is what an honest peer might do, so that the fuzzer
 * begins near the deep states. */
#include "peer.h"

#include "net/report.h"
#include "sched/daemon.h"
#include "server/daemon.h"
#include "worker/call/saved.h"

enum {
    RANKS = 3,
    SERVER = RANKS,
    SCHEDULER_PORT = 9000,
    NODE_PORT = 9001,
    PEER_PORT = 9002,
    SERVER_LANE = 2,
    PIECE_BYTES = 8192,
    TENSOR_ELEMENTS = 5000,
    LARGEST_BODY_BYTES = 65536,
    STANDING = 7,      /* The number of an APPLY from a job that another scheduler had. */
    FRAME_KINDS = 128, /* Beyond the last. Raw bytes reach the others. */
};

/* The last of the slots that the peer may open. Those before are plain push-pulls'. */
enum {
    MERGING = MOST_SLOTS - 8,
    AGREEING,
    READING,
    RESTORING,
    FREEING,
    WEIGHTS,
    COMPRESSED,
    JOINING,
};

#define HOST "10.0.0.1"

static const struct bpsr_id job_id = {1, 2};

struct scene {
    struct input input;
    enum bpsr_role role;
    bool is_elastic;
    int honest_moves;
    const char *settings[10];
    struct peer peer;
};

/* ---- The node ---- */

static void run_daemon(void *argument) {
    struct scene *scene = argument;
    struct bpsr_settings settings;
    struct bpsr_fault fault;
    FUZZ_CHECK(bpsr_settings_load(&settings, NULL, scene->settings, &fault) == 0);
    if (scene->role == BPSR_ROLE_SERVER)
        bpsr_server_run(&settings, NULL);
    else
        bpsr_sched_run(&settings);
}

static void call_on_state(bpsr_job *job, const bpsr_options *options) {
    void *state;
    size_t bytes;
    bpsr_op *op;
    if (bpsr_get_compression_state(job, &state, &bytes, options, &op) != 0 || bpsr_wait(op) != 0)
        return;
    if (bpsr_set_compression_state(job, state, bytes, options, &op) == 0)
        bpsr_wait(op);
    sim_free(state);
}

static void make_calls(bpsr_job *job) {
    const bpsr_options *gradient = BPSR_OPTIONS(.name = "w", .compression = "bf16,ef=1");
    bpsr_op *ops[7];
    float *tensors[BPSR_COUNT(ops)];
    for (size_t i = 0; i < BPSR_COUNT(ops); i++)
        tensors[i] = sim_allocate(TENSOR_ELEMENTS * sizeof(float));
    bpsr_push_pull(job, tensors[0], tensors[0], TENSOR_ELEMENTS, BPSR_FLOAT32, BPSR_AVG, NULL,
                   &ops[0]);
    bpsr_broadcast(job, tensors[1], 100, BPSR_FLOAT32, 2, NULL, &ops[1]);
    bpsr_reduce(job, tensors[2], tensors[2], 100, BPSR_FLOAT32, BPSR_SUM, 1, NULL, &ops[2]);
    bpsr_send(job, tensors[3], TENSOR_ELEMENTS, BPSR_FLOAT32, 2, 0, NULL, &ops[3]);
    bpsr_receive(job, tensors[4], 100, BPSR_FLOAT32, BPSR_ANY_SOURCE, 0, NULL, &ops[4]);
    bpsr_push_pull(job, tensors[5], tensors[5], TENSOR_ELEMENTS, BPSR_FLOAT32, BPSR_SUM, gradient,
                   &ops[5]);
    bpsr_join(job, NULL, &ops[6]);
    call_on_state(job, gradient);
    for (size_t i = 0; i < BPSR_COUNT(ops); i++) {
        FUZZ_CHECK(ops[i] == NULL || bpsr_wait(ops[i]) != BPSR_PENDING);
        sim_free(tensors[i]);
    }
}

static void run_worker(void *argument) {
    struct scene *scene = argument;
    bpsr_job *job;
    int status = bpsr_init(
        &job, BPSR_CONFIG(.size = RANKS, .settings = scene->settings, .ignore_environment = true));
    for (int64_t step = 0; status == 0; step++) {
        make_calls(job);
        if (bpsr_admit(job) != BPSR_ERR_REGROUP)
            break;
        status = bpsr_regroup(&job, step);
    }
    bpsr_shutdown(job);
}

/* ---- Honest bodies ---- */

static uint32_t own_node(const struct scene *scene) {
    return scene->role == BPSR_ROLE_WORKER ? 0 : SERVER;
}

static void write_application(struct bpsr_codec *codec, int node) {
    bool is_worker = node != SERVER;
    struct bpsr_application application = {.role = is_worker ? BPSR_ROLE_WORKER : BPSR_ROLE_SERVER,
                                           .rank = is_worker ? node : BPSR_UNSET,
                                           .size = is_worker ? RANKS : BPSR_UNSET,
                                           .may_serve = true,
                                           .share = BPSR_UNSET,
                                           .server_count = 1,
                                           .machine = {node / 2, 0},
                                           .host = {is_worker ? node / 2 : 9, 0},
                                           .host_name = "peer"};
    application.local_rank = application.local_size = application.machine_id =
        application.machine_count = application.partition_bytes = BPSR_UNSET;
    bpsr_code_application(codec, &application);
}

/* The connections take turns at being each node, so the fifth is rank 0 coming back. */
static void write_roster(struct bpsr_codec *codec, uint32_t node) {
    uint32_t machine_of[RANKS] = {0, 0, 1};
    bpsr_code_roster(codec, &(struct bpsr_roster){.job = job_id,
                                                  .node = node,
                                                  .serves = true,
                                                  .local_size = 2,
                                                  .size = RANKS,
                                                  .machine_count = 2,
                                                  .server_count = 1,
                                                  .machine_of = machine_of});
}

/* The first two epochs have the same weights. Each later one moves lanes. */
static void write_placement(struct bpsr_codec *codec, uint32_t epoch) {
    struct bpsr_share shares[] = {
        {0, 0, epoch > 2 && epoch % 2 ? 300 : 1, 1, true, 100, {{HOST, NODE_PORT}, 1, 0}},
        {2, 1, 30, 3, true, 100, {{HOST, PEER_PORT}, 1, 0}},
        {SERVER,
         BPSR_NO_MACHINE,
         epoch < 4 ? 100 : 0,
         SERVER_LANE,
         true,
         100,
         {{HOST, PEER_PORT}, 1, 0}},
    };
    bpsr_code_placement(codec,
                        &(struct bpsr_placement){.partition_bytes = 2 * PIECE_BYTES,
                                                 .local_lanes = 1,
                                                 .sums_locally = true,
                                                 .dials_near = true,
                                                 .wants_rates = true,
                                                 .restores = epoch == 6,
                                                 .lanes_used = SERVER_LANE,
                                                 .server_count = epoch < 6,
                                                 .share_count = BPSR_COUNT(shares) - (epoch >= 6),
                                                 .shares = shares});
}

static void write_arrival(struct bpsr_codec *codec, const struct scene *scene, uint32_t connection,
                          uint32_t step, struct bpsr_frame *frame) {
    struct bpsr_ticket ticket = {
        .step = step, .generation = connection / (RANKS + 1), .rank = connection % (RANKS + 1)};
    write_application(codec, (int)ticket.rank);
    frame->value = scene->is_elastic && ticket.generation > 0 && ticket.rank != SERVER && step < 8;
    if (frame->value != 0)
        bpsr_code_ticket(codec, &ticket);
    frame->lane = step == STANDING;
    if (step != STANDING)
        return;
    bpsr_code_standing(codec, &(struct bpsr_standing){.job = job_id, .node = ticket.rank});
    if (ticket.rank == SERVER)
        return;
    bpsr_code_progress(
        codec, &(struct bpsr_progress){.epoch = 1, .cores = 1, .seal.number = scene->is_elastic});
    write_roster(codec, ticket.rank);
    write_placement(codec, 1);
}

static void write_result(struct bpsr_codec *codec, uint32_t number) {
    struct bpsr_frame result = {.kind = BPSR_FRAME_ANSWER,
                                .length = PIECE_BYTES,
                                .lane = SERVER_LANE,
                                .result = 1 + number};
    uint8_t piece[PIECE_BYTES] = {0};
    BPSR_CODE(codec, result);
    BPSR_CODE(codec, piece);
}

/* The last share, which is the server's, is so many times slower than the others. */
static void write_rates(struct bpsr_codec *codec, uint32_t share_count, uint32_t slowness) {
    for (uint32_t i = 1; i <= share_count; i++) {
        struct bpsr_lane_rate rate = {BPSR_MIB / (i < share_count ? 1 : slowness),
                                      50 * BPSR_MILLISECOND};
        BPSR_CODE(codec, rate);
    }
}

static void hold_records(struct bpsr_open *open, bool are_weights) {
    struct bpsr_description *description = &open->description;
    struct bpsr_compression compression;
    struct bpsr_fault fault;
    FUZZ_CHECK(bpsr_compression_parse(&compression, "topk:0.01", "it", &fault) == 0);
    description->count = TENSOR_ELEMENTS;
    if (are_weights)
        description->collective = BPSR_COLLECTIVE_SHARE_WEIGHTS;
    else
        description->compressor = bpsr_compressor_for(&compression, TENSOR_ELEMENTS);
    open->bytes = are_weights ? BPSR_WEIGHT_RECORD_BYTES : description->compressor.record_bytes;
    open->anchor = (struct bpsr_anchor){{are_weights, 0}, 1, 0, 1, open->bytes, open->bytes, 0};
    if (!are_weights)
        bpsr_anchor_fit(&open->anchor, &description->compressor, BPSR_FLOAT32, TENSOR_ELEMENTS);
    open->flags |= BPSR_OPEN_ANCHORED;
}

static void write_record(struct bpsr_codec *codec, bool is_weights) {
    struct bpsr_open open = {0};
    uint8_t state[BPSR_WEIGHT_RECORD_BYTES] = {0};
    hold_records(&open, is_weights);
    struct bpsr_kept header = {.bytes = sizeof state, .anchor = open.anchor};
    BPSR_CODE(codec, header);
    BPSR_CODE(codec, state);
}

/* The home of the call that has the slot COMPRESSED. */
static void ask_to_agree(struct bpsr_open *open) {
    hold_records(open, false);
    open->description.pace = (struct bpsr_pace){0.5f, 4};
    open->draw = (struct bpsr_draw){1, 1};
    open->bytes = 0;
    open->flags = BPSR_OPEN_HOME | BPSR_OPEN_AGREES;
}

/* One rank's call on the residual that COMPRESSED leaves. */
static void hold_residuals(struct bpsr_open *open, uint32_t number) {
    static const uint32_t moves[] = {BPSR_OPEN_CONTRIBUTES | BPSR_OPEN_RECEIVES,
                                     BPSR_OPEN_CONTRIBUTES, 0};
    hold_records(open, false);
    open->description =
        (struct bpsr_description){.collective = BPSR_COLLECTIVE_GET_STATE + number - READING,
                                  .type = BPSR_FLOAT32,
                                  .count = TENSOR_ELEMENTS};
    open->anchor.era += number - READING;
    open->bytes = bpsr_residual_bytes(&open->anchor, sizeof(float));
    open->flags = BPSR_OPEN_ANCHORED | moves[number - READING];
    open->part_count = 1;
}

/* The two ranks of the first machine meet at their relay, and the two machines at the server. */
static void merge(struct bpsr_open *open) {
    open->flags &= ~BPSR_OPEN_HOME;
    open->part_count = open->machine.part_count = 2;
}

/* Those that the node hasn't opened differ by their number. */
static struct slot choose_slot(const struct peer *peer, uint32_t number) {
    static const uint32_t sizes[] = {64, 0, 2 * PIECE_BYTES + 64};
    if ((int)number < peer->slots_seen)
        return peer->slots[number];
    struct slot slot = {
        .id = {number, 1},
        .open = {.description = {.collective = BPSR_COLLECTIVE_PUSH_PULL,
                                 .type = BPSR_FLOAT32,
                                 .rule = number / 4 % 2 ? BPSR_AVG : BPSR_SUM},
                 .bytes = sizes[number % BPSR_COUNT(sizes)],
                 .piece_bytes = PIECE_BYTES,
                 .timeout_ms = 100,
                 .flags = BPSR_OPEN_CONTRIBUTES | BPSR_OPEN_RECEIVES | BPSR_OPEN_HOME,
                 .part_count = RANKS,
                 .summands = 1,
                 .circle = 1}};
    if (number == MERGING)
        merge(&slot.open);
    else if (number == AGREEING)
        ask_to_agree(&slot.open);
    else if (number >= READING && number <= FREEING)
        hold_residuals(&slot.open, number);
    else if (number == WEIGHTS || number == COMPRESSED)
        hold_records(&slot.open, number == WEIGHTS);
    else if (number == JOINING)
        slot.open = (struct bpsr_open){.description.collective = BPSR_COLLECTIVE_JOIN,
                                       .piece_bytes = PIECE_BYTES,
                                       .flags = BPSR_OPEN_HOME,
                                       .part_count = RANKS,
                                       .summands = 1,
                                       .circle = 1};
    return slot;
}

/* Says whom a frame on a lane is from, or else for. */
static void address(const struct scene *scene, const struct end *end, const struct slot *slot,
                    struct bpsr_frame *frame) {
    struct bpsr_link_claim claim = end->ours.claim;
    bool is_merged = slot->open.machine.part_count > 0;
    frame->slot = slot->id;
    frame->rank = end->dialed ? (uint16_t)claim.rank : slot->rank;
    frame->part = slot->part;
    if (!end->dialed)
        return;
    frame->part = (uint16_t)bpsr_min(claim.rank, slot->open.part_count - 1);
    if (is_merged && claim.relays)
        frame->rank |= BPSR_MERGED;
    if (is_merged && !claim.relays && claim.rank < 2 && scene->role == BPSR_ROLE_WORKER) {
        frame->rank |= BPSR_MERGED;
        frame->lane = SERVER_LANE;
    }
}

static void write_fault(struct bpsr_codec *codec, int status) {
    bpsr_code_fault(codec, &(struct bpsr_fault){.status = status, .text = "so it says"});
}

static void write_for_lane(const struct scene *scene, struct end *end, uint32_t number,
                           struct bpsr_frame *frame, struct bpsr_codec *codec) {
    struct slot slot = choose_slot(&scene->peer, number);
    struct bpsr_agreement agreement = {slot.open.draw, slot.open.description.pace, number % 2, 0,
                                       0};
    struct bpsr_arc arc = {number, BPSR_POSITIONS};
    struct bpsr_stock stock = {BPSR_MIB, BPSR_GIB, 0};
    address(scene, end, &slot, frame);
    switch (frame->kind) {
    case BPSR_FRAME_OPEN:
        bpsr_code_open(codec, &slot.open);
        break;
    case BPSR_FRAME_PUSH:
    case BPSR_FRAME_ANSWER:
        frame->index = end->next_piece[number]++;
        codec->used =
            bpsr_min(LARGEST_BODY_BYTES, bpsr_piece_span(slot.open.bytes, slot.open.piece_bytes,
                                                         frame->index, frame->index + 1));
        memset(codec->bytes, 1, codec->used);
        break;
    case BPSR_FRAME_ASK:
        frame->index = 1;
        break;
    case BPSR_FRAME_MOVE:
    case BPSR_FRAME_MOVED:
        frame->index = end->next_piece[number];
        frame->value = 3;
        break;
    case BPSR_FRAME_AGREED:
        BPSR_CODE(codec, agreement);
        break;
    case BPSR_FRAME_JOINED:
    case BPSR_FRAME_JOIN_ENDED:
        frame->slot = (struct bpsr_id){slot.open.circle, 0};
        break;
    case BPSR_FRAME_FAIL:
    case BPSR_FRAME_LATE:
        write_fault(codec, BPSR_ERR_PEER);
        break;
    case BPSR_FRAME_TAKE_RECORDS:
        BPSR_CODE(codec, arc);
        break;
    case BPSR_FRAME_ADD_RECORDS:
    case BPSR_FRAME_KEEP_RECORDS:
        write_record(codec, number % 2);
        break;
    case BPSR_FRAME_RECORDS:
        frame->rank = 0;
        BPSR_CODE(codec, stock);
        for (uint32_t i = 0; i < number % 3; i++)
            write_record(codec, i);
        break;
    default:
        break;
    }
}

static void write_for_control(const struct scene *scene, const struct end *end, uint32_t number,
                              struct bpsr_frame *frame, struct bpsr_codec *codec) {
    bool regroups = scene->is_elastic && (frame->kind == BPSR_FRAME_ABORT) == (number == 0);
    struct bpsr_lane_stock stock = {SERVER, {number * BPSR_MIB, BPSR_GIB, BPSR_MIB}};
    /* A server's frames are for a tenant, or else for the whole server. */
    if (number % 2 == 0)
        frame->slot = scene->role == BPSR_ROLE_SERVER ? job_id : end->tenant;
    switch (frame->kind) {
    case BPSR_FRAME_APPLY:
        write_arrival(codec, scene, (uint32_t)(end - scene->peer.ends), number, frame);
        break;
    case BPSR_FRAME_GENERATION:
        bpsr_code_seal(codec, &(struct bpsr_seal){.step = number, .number = number + 1});
        break;
    case BPSR_FRAME_SURVEY:
        bpsr_code_question(codec, &(struct bpsr_question){0});
        break;
    case BPSR_FRAME_DIAL:
    case BPSR_FRAME_LISTENING:
    case BPSR_FRAME_SERVING:
        bpsr_code_service(codec, &(struct bpsr_service){{HOST, PEER_PORT}, 1, BPSR_GIB});
        break;
    case BPSR_FRAME_ROSTER:
        write_roster(codec, own_node(scene));
        break;
    case BPSR_FRAME_PLACEMENT:
        frame->index = 1 + number;
        write_placement(codec, frame->index);
        break;
    case BPSR_FRAME_READY:
    case BPSR_FRAME_LINKED:
        frame->index = end->epoch;
        break;
    case BPSR_FRAME_HAND_OVER:
        frame->value = 1 + number % 3;
        frame->index = number % frame->value;
        break;
    case BPSR_FRAME_LOST:
        frame->index = SERVER_LANE;
        frame->value = 1;
        break;
    case BPSR_FRAME_RESULT:
        write_result(codec, number);
        break;
    case BPSR_FRAME_CUT:
        BPSR_CODE(codec, (uint32_t){SERVER_LANE});
        break;
    case BPSR_FRAME_HANDED_OVER:
        frame->index = end->epoch;
        BPSR_CODE(codec, stock);
        break;
    case BPSR_FRAME_RATES:
        frame->index = end->epoch;
        write_rates(codec, end->share_count, 1 + number);
        break;
    case BPSR_FRAME_GROUP_FAULT:
        bpsr_code_group_fault(
            codec, &(struct bpsr_group_fault){
                       .members = {{UINT8_MAX}},
                       .failure = {{.status = BPSR_ERR_TIMEOUT, .text = "so it says"}, {{1}}}});
        break;
    case BPSR_FRAME_UNREACHABLE:
    case BPSR_FRAME_APART:
        frame->value = number % (RANKS + 1);
        frame->lane = number / (RANKS + 1);
        write_fault(codec, BPSR_ERR_PEER);
        break;
    case BPSR_FRAME_FAULT:
    case BPSR_FRAME_WAITING:
    case BPSR_FRAME_ABORT:
        write_fault(codec, regroups ? BPSR_ERR_REGROUP : BPSR_ERR_PEER);
        break;
    default:
        break;
    }
}

/* ---- Moves ---- */

enum twist {
    OTHER_NUMBERS = 1,
    PATCHED = 2,
    OTHER_LENGTH = 4,
    SHARED_BODY = 8,
    WITH_ARENA = 16,
    HURRIED = 32, /* The next move follows before the node has read this one. */
    OTHER_ADDRESS = 64,
    RELAYED = 128,
};

static void send_frame(struct scene *scene, struct end *end, struct input *input) {
    static uint8_t bytes[BPSR_FRAME_BYTES + LARGEST_BODY_BYTES];
    struct peer *peer = &scene->peer;
    uint8_t *body = bytes + BPSR_FRAME_BYTES;
    struct bpsr_frame frame = {.kind = take_byte(input) % FRAME_KINDS, .receipt = end->frames};
    uint8_t twists = take_byte(input);
    uint32_t number = take_byte(input) % MOST_SLOTS;
    struct bpsr_codec codec = bpsr_writer(body, LARGEST_BODY_BYTES);
    if (frame.kind < BPSR_FRAME_APPLY)
        write_for_lane(scene, end, number, &frame, &codec);
    else
        write_for_control(scene, end, number, &frame, &codec);
    frame.length = (uint32_t)codec.used;
    if (twists & RELAYED)
        frame.lane = SERVER_LANE;
    if (twists & OTHER_ADDRESS) {
        frame.lane ^= take_number(input);
        frame.rank ^= (uint16_t)take_number(input);
        frame.part ^= (uint16_t)take_number(input);
    }
    if (twists & OTHER_NUMBERS) {
        frame.index ^= take_number(input);
        frame.value = take_number(input);
        frame.result = take_byte(input);
        frame.receipt ^= take_byte(input);
    }
    if (twists & OTHER_LENGTH) {
        uint32_t length = take_number(input) % LARGEST_BODY_BYTES;
        memset(body + frame.length, 0, length > frame.length ? length - frame.length : 0);
        frame.length = length;
    }
    if (twists & PATCHED)
        apply_patch(take_patch(input), body, frame.length);
    size_t length = BPSR_FRAME_BYTES + frame.length;
    if ((twists & SHARED_BODY) && peer->arena.memory != NULL) {
        memcpy(peer->arena.memory, body, frame.length);
        frame.kind |= 1 << 16;
        length = BPSR_FRAME_BYTES;
    }
    memcpy(bytes, &frame, sizeof frame);
    peer_send(peer, end, bytes, length, twists & WITH_ARENA);
    if (!(twists & HURRIED))
        peer_settle(peer);
}

enum door {
    BY_TCP,
    NEAR,
    AS_RELAY, /* By TCP too. */
};

static void dial(struct scene *scene, struct input *input) {
    enum door door = take_byte(input) % 3;
    struct bpsr_endpoint endpoint = {HOST, scene->role == BPSR_ROLE_SCHEDULER ? SCHEDULER_PORT
                                                                              : NODE_PORT};
    if (door == NEAR)
        endpoint = bpsr_near_endpoint(job_id, own_node(scene),
                                      scene->role == BPSR_ROLE_SERVER ? NODE_PORT : 0);
    bool is_control = scene->role == BPSR_ROLE_SCHEDULER;
    peer_dial(&scene->peer, &endpoint, is_control ? (struct bpsr_id){0} : job_id,
              (struct bpsr_link_claim){
                  .rank = take_byte(input) % (RANKS + 1), .relays = door == AS_RELAY, .epoch = 1});
}

enum move {
    FRAME,
    DIAL,
    RAW_BYTES,
    PATCH_HANDSHAKE,
    CLOSE,
    WAIT,
    MOVES = 8 /* The rest are frames too. */
};

/* The first byte gives the move and the connection. */
#define MOVE(move, end) ((move) + MOVES * (end))

static void make_move(struct scene *scene, struct input *input) {
    struct peer *peer = &scene->peer;
    uint8_t first = take_byte(input);
    struct end *end = peer->end_count > 0 ? &peer->ends[first / MOVES % peer->end_count] : NULL;
    enum move move = first % MOVES;
    if (move == DIAL) {
        dial(scene, input);
    } else if (move == PATCH_HANDSHAKE) {
        peer->next_patch = take_patch(input);
    } else if (move == WAIT) {
        sim_sleep(BPSR_MILLISECOND << first / MOVES % 14);
    } else if (end != NULL && move == RAW_BYTES) {
        struct input raw = take_bytes(input, take_byte(input));
        peer_send(peer, end, raw.bytes, raw.length, false);
    } else if (end != NULL && move == CLOSE) {
        peer_close(end);
    } else if (end != NULL) {
        send_frame(scene, end, input);
        return;
    }
    peer_settle(peer);
}

#define SAY_OF(slot, end, kind) MOVE(FRAME, end), BPSR_FRAME_##kind, 0, slot
#define SAY(end, kind) SAY_OF(0, end, kind)
#define PUSH_RESIDUAL(slot)                                                                        \
    SAY_OF(slot, 2, OPEN), SAY_OF(slot, 2, PUSH), SAY_OF(slot, 2, PUSH), SAY_OF(slot, 2, PUSH)
#define SHARE(end) MOVE(FRAME, end), BPSR_FRAME_PING, WITH_ARENA, 0, SAY(end, MAPPED)
#define ENTER(door, rank) MOVE(DIAL, 0), door, rank
#define LINK SAY(0, PLACEMENT), SAY(1, WELCOME), SAY(2, WELCOME), ENTER(NEAR, 1), ENTER(BY_TCP, 2)
#define ALL_SAY(kind) SAY(0, kind), SAY(1, kind), SAY(2, kind)
#define ARRIVE(end) ENTER(BY_TCP, 0), SAY(end, APPLY)
#define RETURN(end) ENTER(BY_TCP, 0), SAY_OF(STANDING, end, APPLY)
#define ASSEMBLE                                                                                   \
    ARRIVE(0), ARRIVE(1), ARRIVE(2), ARRIVE(3), ALL_SAY(SERVING), SAY(3, SERVING), ALL_SAY(LINKED)

static struct input honest_start(const struct scene *scene) {
    /* clang-format off */
    static const uint8_t survivor[] = {
        SAY(0, WAITING), SAY(0, ELASTIC), SAY(0, GENERATION), SAY(0, ROSTER), LINK, SAY(0, START),
        SAY(0, ABORT), SAY(0, END)};
    static const uint8_t worker[] = {
        SAY(0, WAITING), SAY(0, ROSTER), LINK, SAY(0, START), SHARE(2), SHARE(3),
        SAY_OF(1, 0, PLACEMENT), SAY_OF(2, 0, HAND_OVER), SAY_OF(2, 1, RECORDS), SAY(1, RECORDS),
        SAY(0, SETTLED), SAY_OF(2, 0, PLACEMENT), SAY(0, LOST), SAY(0, RESULT), SAY(0, FLUSHED),
        SAY(0, RESTORE)};
    static const uint8_t server[] = {
        SAY(0, WAITING), SAY(0, ROSTER), ENTER(NEAR, 0), ENTER(BY_TCP, 1), ENTER(BY_TCP, 2),
        SAY(0, START), SHARE(1), SAY(1, OPEN), SAY(2, OPEN), SAY(3, OPEN), SAY(1, PUSH),
        SAY(2, PUSH), SAY_OF(AGREEING, 1, OPEN), SAY_OF(AGREEING, 2, OPEN),
        SAY_OF(AGREEING, 3, OPEN), PUSH_RESIDUAL(RESTORING), PUSH_RESIDUAL(READING),
        SAY_OF(FREEING, 2, OPEN), ENTER(AS_RELAY, 0), SAY_OF(MERGING, 4, OPEN),
        SAY_OF(MERGING, 3, OPEN), SAY_OF(MERGING, 4, PUSH), SAY_OF(MERGING, 3, PUSH),
        SAY_OF(MERGING, 4, MOVE), SAY(2, KEEP_RECORDS), SAY_OF(1, 2, TAKE_RECORDS)};
    static const uint8_t scheduler[] = {
        ASSEMBLE, SAY(0, RATES), SAY_OF(1, 3, RETIRE), SAY(0, HANDED_OVER), SAY(2, HANDED_OVER),
        ALL_SAY(READY), ALL_SAY(LINKED), SAY(0, HANDED_OVER), SAY(2, HANDED_OVER), ALL_SAY(READY),
        SAY(0, HANDED_OVER), SAY(2, HANDED_OVER)};
    static const uint8_t regrouping[] = {
        ASSEMBLE, ARRIVE(4), ARRIVE(5), MOVE(CLOSE, 2), MOVE(CLOSE, 3), MOVE(WAIT, 10),
        SAY(4, SERVING), SAY(5, SERVING)};
    static const uint8_t resuming[] = {
        RETURN(0), RETURN(1), RETURN(2), RETURN(3), ALL_SAY(READY), ALL_SAY(LINKED),
        MOVE(CLOSE, 3), MOVE(WAIT, 10), ALL_SAY(RESULT), ALL_SAY(CUT), SAY(0, HANDED_OVER),
        SAY(2, HANDED_OVER), ALL_SAY(READY), ALL_SAY(LINKED)};
    /* clang-format on */
    if (scene->role == BPSR_ROLE_SCHEDULER && scene->honest_moves % 3 == 0)
        return (struct input){resuming, sizeof resuming};
    if (scene->role == BPSR_ROLE_SCHEDULER)
        return scene->is_elastic ? (struct input){regrouping, sizeof regrouping}
                                 : (struct input){scheduler, sizeof scheduler};
    if (scene->role == BPSR_ROLE_SERVER)
        return (struct input){server, sizeof server};
    return scene->is_elastic ? (struct input){survivor, sizeof survivor}
                             : (struct input){worker, sizeof worker};
}

static void run_peer(void *argument) {
    struct scene *scene = argument;
    struct peer *peer = &scene->peer;
    if (scene->role != BPSR_ROLE_SCHEDULER) {
        struct bpsr_endpoint neighbour = bpsr_near_endpoint(job_id, 1, 0);
        peer_listen(peer, &(struct bpsr_endpoint){HOST, SCHEDULER_PORT});
        peer_listen(peer, &(struct bpsr_endpoint){HOST, PEER_PORT});
        peer_listen(peer, &neighbour);
    }
    sim_spawn("node", 0, 0, scene->role == BPSR_ROLE_WORKER ? run_worker : run_daemon, scene);
    peer_settle(peer);
    struct input start = honest_start(scene);
    for (int i = 0; i < scene->honest_moves && start.length > 0; i++)
        make_move(scene, &start);
    while (scene->input.length > 0)
        make_move(scene, &scene->input);
    peer_leave(peer);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    static struct scene scene;
    scene = (struct scene){.input = {bytes, length},
                           .settings = {("DMLC_PS_ROOT_URI=" HOST), "DMLC_NUM_SERVER=1",
                                        "DMLC_PORT=9001", "BPSR_JOIN_TIMEOUT=12",
                                        "BPSR_KERNELS=scalar", "BYTEPS_MIN_COMPRESS_BYTES=0"}};
    uint8_t first = take_byte(&scene.input), second = take_byte(&scene.input);
    scene.role = first % 4 % 3;
    scene.settings[6] = first & 4 ? "BPSR_CORES=2" : "BPSR_CORES=1";
    scene.is_elastic = first & 16;
    scene.settings[7] = scene.is_elastic ? "BPSR_MIN_SIZE=2" : "BPSR_MIN_SIZE=";
    scene.honest_moves = 39 - second % 40;
    scene.peer.lacks_token = second >= 0xf0;
    scene.settings[8] = scene.peer.lacks_token ? "BPSR_TOKEN=unknown to the peer" : "BPSR_OPEN=1";
    fuzz_begin(first & 8 ? 2 : 0);
    sim_spawn("peer", 0, 0, run_peer, &scene);
    return fuzz_finish();
}
