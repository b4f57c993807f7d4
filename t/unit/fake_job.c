#include "fake_job.h"

#include <math.h>

#include "worker/lanes/credit.h"

#define TICK_NS (2 * BPSR_MILLISECOND)
#define REPORT_PERIOD_NS (50 * BPSR_MILLISECOND)

#define EACH_NODE(node, job)                                                                       \
    for (struct fake_node * (node) = (job)->nodes; (node) < (job)->nodes + (job)->node_count;      \
         (node)++)

static struct fake_job *job_of(const struct fake_node *node) {
    return BPSR_CONTAINER(node->seat.placer, struct fake_job, placer);
}

static struct fake_node *node_of(struct bpsr_seat *seat) {
    return BPSR_CONTAINER(seat, struct fake_node, seat);
}

static bool is_rank(const struct fake_node *node) {
    return node->application.role == BPSR_ROLE_WORKER;
}

static int64_t now_ns(const struct fake_job *job) {
    return job->placer.core->now_ns;
}

static void say(struct fake_node *node, struct bpsr_frame frame, const void *body) {
    struct bpsr_codec codec = bpsr_reader(body, frame.length);
    if (!bpsr_placer_frame(&node->seat, &frame, &codec))
        give_up(__FILE__, __LINE__, "frame %u of node %u was refused", frame.kind,
                node->seat.number);
}

/* ---- The placement ---- */

static const struct bpsr_share *share_of(const struct fake_node *node) {
    const struct bpsr_placement *placement = &job_of(node)->placement;
    for (uint32_t i = 0; i < placement->share_count; i++) {
        if (placement->shares[i].service.endpoint.port == node - job_of(node)->nodes)
            return &placement->shares[i];
    }
    return NULL;
}

bool is_listed(const struct fake_node *node) {
    return share_of(node) != NULL;
}

/* Ports tell nodes apart, since numbers are used again. */
static struct fake_node *listed_node(struct fake_job *job, uint32_t share) {
    return &job->nodes[job->placement.shares[share].service.endpoint.port];
}

double fraction_on(const struct fake_node *node) {
    const struct bpsr_placement *placement = &job_of(node)->placement;
    double total = 0;
    for (uint32_t i = 0; i < placement->share_count; i++)
        total += placement->shares[i].weight;
    return is_listed(node) ? share_of(node)->weight / total : 0;
}

double fraction_on_ranks(const struct fake_job *job) {
    double fraction = 0;
    for (uint32_t rank = 0; rank < job->placer.roster.size; rank++)
        fraction += fraction_on(&job->nodes[rank]);
    return fraction;
}

static const struct bpsr_planned_lane *lane_at(const struct fake_job *job, uint32_t position) {
    struct bpsr_virtual_lane lane = {.position = position};
    return &job->plan.lanes[bpsr_plan_find(&job->plan, lane)];
}

/* ---- State ---- */

static uint32_t due_lane_of_record(const struct fake_job *job, uint32_t record) {
    return lane_at(job, (uint32_t)(record * (BPSR_POSITIONS / FAKE_RECORDS)))->number;
}

void store_state(struct fake_job *job, uint64_t bytes) {
    job->record_bytes = bytes / FAKE_RECORDS;
    for (uint32_t record = 0; record < FAKE_RECORDS; record++)
        job->lane_of_record[record] = due_lane_of_record(job, record);
}

static uint64_t bytes_in_lanes(const struct fake_job *job, uint32_t first, uint32_t count) {
    uint64_t bytes = 0;
    for (uint32_t record = 0; job->record_bytes > 0 && record < FAKE_RECORDS; record++)
        bytes += job->lane_of_record[record] - first < count ? job->record_bytes : 0;
    return bytes;
}

uint64_t bytes_stored_on(const struct fake_node *node) {
    uint32_t first = node->seat.first_lane;
    return first > 0 ? bytes_in_lanes(job_of(node), first, node->seat.service.lane_count) : 0;
}

/* The bytes that lie outside a lane's arc. With moves, they go where they belong. */
static uint64_t strays_of(struct fake_job *job, uint32_t lane, bool moves) {
    uint64_t bytes = 0;
    for (uint32_t record = 0; job->record_bytes > 0 && record < FAKE_RECORDS; record++) {
        if (job->lane_of_record[record] != lane || due_lane_of_record(job, record) == lane)
            continue;
        bytes += job->record_bytes;
        if (moves)
            job->lane_of_record[record] = due_lane_of_record(job, record);
    }
    return bytes;
}

static void begin_hand_over(struct fake_node *rank, const struct bpsr_frame *frame) {
    struct fake_job *job = job_of(rank);
    uint64_t bytes = 0;
    REQUIRE(rank->handed_over_ns == 0 && frame->index < frame->value);
    EACH_NODE (node, job)
        REQUIRE(node->is_gone || !node->owes_ready);
    for (uint32_t i = frame->index; i < job->plan.lane_count; i += frame->value)
        bytes += strays_of(job, job->plan.lanes[i].number, false);
    rank->hand_over = *frame;
    rank->handed_over_ns =
        now_ns(job) + (int64_t)((double)bytes * BPSR_SECOND / job->link_bytes_per_second);
}

static void end_hand_over(struct fake_node *rank) {
    struct fake_job *job = job_of(rank);
    struct bpsr_lane_stock stocks[4 * MOST_FAKE_NODES];
    uint32_t count = 0;
    for (uint32_t i = rank->hand_over.index; i < job->plan.lane_count; i += rank->hand_over.value) {
        const struct bpsr_planned_lane *lane = &job->plan.lanes[i];
        const struct fake_node *server = listed_node(job, lane->share);
        if (!server->has_had_weight)
            continue;
        uint64_t carried_bytes = strays_of(job, lane->number, true);
        uint64_t stored_bytes = bytes_in_lanes(job, lane->number, 1);
        uint64_t room_bytes = server->memory_bytes / server->cores;
        REQUIRE(stored_bytes + carried_bytes <= room_bytes);
        job->carried_bytes += carried_bytes;
        job->epoch_carried_bytes += carried_bytes;
        stocks[count++] = (struct bpsr_lane_stock){
            lane->node, {stored_bytes, room_bytes - stored_bytes, job->busiest_bytes}};
    }
    rank->handed_over_ns = 0;
    say(rank,
        (struct bpsr_frame){
            .kind = BPSR_FRAME_HANDED_OVER, .length = count * sizeof *stocks, .index = job->epoch},
        stocks);
}

static void settle(struct fake_job *job) {
    for (uint32_t record = 0; job->record_bytes > 0 && record < FAKE_RECORDS; record++)
        REQUIRE(job->lane_of_record[record] == due_lane_of_record(job, record));
    EACH_NODE (node, job)
        REQUIRE(bytes_stored_on(node) <= node->memory_bytes);
    if (job->epoch_carried_bytes > job->most_carried_bytes)
        job->most_carried_bytes = job->epoch_carried_bytes;
    job->epoch_carried_bytes = 0;
    job->is_settled = true;
}

/* ---- Traffic ---- */

static void deal_partitions(struct fake_job *job) {
    EACH_NODE (node, job)
        node->partitions_left = 0;
    for (uint32_t i = 0; i < job->cut.count; i++) {
        if (job->summers[i] == NULL)
            continue;
        job->summers[i] = listed_node(job, lane_at(job, bpsr_cut_position(&job->cut, i))->share);
        job->summers[i]->partitions_left++;
    }
}

static void begin_step(struct fake_job *job) {
    job->call = bpsr_id_with_number(job->call, 1);
    job->cut = bpsr_cut_bytes(job->call, job->tensor_bytes, job->tensor_bytes,
                              job->placer.roster.machine_count, job->placement.partition_bytes);
    REQUIRE(job->cut.count <= MOST_FAKE_PARTITIONS);
    job->partitions_left = (uint32_t)job->cut.count;
    for (uint32_t i = 0; i < job->cut.count; i++)
        job->summers[i] = job->nodes;
    deal_partitions(job);
    job->step_begun_ns = now_ns(job);
    if (job->next_report_ns == 0)
        job->next_report_ns = now_ns(job) + REPORT_PERIOD_NS;
}

static void end_partition(struct fake_job *job, struct fake_node *summer) {
    uint32_t i = 0;
    while (job->summers[i] != summer)
        i++;
    job->summers[i] = NULL;
    summer->partitions_left--;
    summer->bytes_done -= (double)job->cut.unit;
    if (--job->partitions_left > 0)
        return;
    job->steps++;
    job->stepping_ns += now_ns(job) - job->step_begun_ns;
    job->longest_step_ns = bpsr_max(job->longest_step_ns, now_ns(job) - job->step_begun_ns);
    job->next_step_ns = now_ns(job) + job->pause_ns;
}

/* Lanes share a worker's link by their windows, and leave what they can't use to the others. A
 * server's link carries every machine's bytes. Rates are multiples of a worker's link. */
static void share_links(struct fake_job *job) {
    double machines = job->placer.roster.machine_count, room = 1;
    EACH_NODE (node, job)
        node->rate = 0;
    for (bool is_done = false; !is_done;) {
        double demand = 0;
        for (uint32_t i = 0; i < job->placement.share_count; i++) {
            const struct fake_node *node = listed_node(job, i);
            /* A rank also returns its sums, and sends itself nothing. */
            double load = is_rank(node) ? 2 * (machines - 1) / machines : 1;
            if (node->partitions_left > 0 && node->rate == 0)
                demand += load * (double)node->window_bytes;
        }
        double rate_per_byte = demand > 0 ? room / demand : 0;
        is_done = true;
        for (uint32_t i = 0; i < job->placement.share_count; i++) {
            struct fake_node *node = listed_node(job, i);
            double most = (now_ns(job) < node->stall_end_ns ? 1e-9 : node->speed) / machines;
            if (node->partitions_left == 0 || node->rate > 0 || is_rank(node) ||
                most >= rate_per_byte * (double)node->window_bytes)
                continue;
            node->rate = most;
            room -= most;
            is_done = false;
        }
        for (uint32_t i = 0; is_done && i < job->placement.share_count; i++) {
            struct fake_node *node = listed_node(job, i);
            if (node->partitions_left > 0 && node->rate == 0)
                node->rate = rate_per_byte * (double)node->window_bytes;
        }
    }
}

static void report_rates(struct fake_job *job) {
    struct bpsr_lane_rate rates[MOST_FAKE_NODES];
    for (uint32_t i = 0; i < job->placement.share_count; i++) {
        struct fake_node *node = listed_node(job, i);
        rates[i] = node->meter;
        node->meter = (struct bpsr_lane_rate){0};
    }
    job->next_report_ns = job->partitions_left > 0 ? now_ns(job) + REPORT_PERIOD_NS : 0;
    if (job->placement.wants_rates && job->reported_epoch == job->epoch && !job->nodes[0].is_gone)
        say(&job->nodes[0],
            (struct bpsr_frame){.kind = BPSR_FRAME_RATES,
                                .length = job->placement.share_count * sizeof *rates,
                                .index = job->epoch},
            rates);
    job->reported_epoch = job->epoch;
}

/* Answers come a run at a time. */
static void answer(struct fake_job *job, struct fake_node *node) {
    double bytes = node->rate * job->link_bytes_per_second * bpsr_seconds(TICK_NS);
    double run_bytes = BPSR_PIECE_BYTES * bpsr_run_pieces(node->window_bytes, BPSR_PIECE_BYTES);
    node->bytes_done += bytes;
    node->unanswered_bytes += bytes;
    while (node->partitions_left > 0 && node->bytes_done >= (double)job->cut.unit)
        end_partition(job, node);
    double rest_bytes = node->partitions_left > 0 ? fmod(node->unanswered_bytes, run_bytes) : 0;
    node->meter.bytes += (uint64_t)(node->unanswered_bytes - rest_bytes);
    node->meter.busy_ns += TICK_NS;
    node->unanswered_bytes = rest_bytes;
}

static void move_traffic(struct fake_job *job) {
    if (job->partitions_left > 0)
        share_links(job);
    EACH_NODE (node, job) {
        if (node->partitions_left > 0)
            answer(job, node);
        else
            node->bytes_done = node->unanswered_bytes = 0;
    }
    if (job->partitions_left == 0 && job->tensor_bytes > 0 && now_ns(job) >= job->next_step_ns)
        begin_step(job);
    if (job->next_report_ns != 0 && now_ns(job) >= job->next_report_ns)
        report_rates(job);
}

/* ---- What the placer does ---- */

static int64_t window_for(const struct fake_job *job, double fraction) {
    struct bpsr_credit credit = {.samples_taken = 1,
                                 .bytes_per_second = (int64_t)job->link_bytes_per_second};
    return bpsr_credit_window(&credit, 1, fraction, BPSR_MILLISECOND);
}

static void follow_placement(struct fake_job *job, uint32_t epoch, struct bpsr_codec *body) {
    double before[MOST_FAKE_NODES] = {0};
    bool is_remap = false;
    REQUIRE(epoch == job->epoch + 1 && (job->is_settled || !job->is_started));
    EACH_NODE (node, job)
        before[node - job->nodes] = fraction_on(node);
    free(job->placement.shares);
    bpsr_plan_destroy(&job->plan);
    bpsr_code_placement(body, &job->placement);
    REQUIRE(!body->bad && bpsr_plan_init(&job->plan, &job->placement));
    EACH_NODE (node, job) {
        bool has_weight = fraction_on(node) > 0;
        REQUIRE(!is_listed(node) || is_rank(node) || !node->is_gone);
        REQUIRE(!has_weight || !job->is_started || (node->is_started && node->dials != DIALS_HANG));
        /* Couriers can take records only from lanes that are still listed. */
        REQUIRE(is_listed(node) || bytes_stored_on(node) == 0);
        node->has_had_weight = is_listed(node) && (node->has_had_weight || has_weight);
        node->window_bytes = window_for(job, fraction_on(node));
        is_remap |= fraction_on(node) != before[node - job->nodes];
    }
    job->remaps += is_remap && job->is_started;
    job->epoch = epoch;
    job->is_settled = false;
    deal_partitions(job);
}

static void on_send(struct bpsr_seat *seat, const struct bpsr_frame *frame, const void *bytes) {
    struct fake_node *node = node_of(seat);
    struct fake_job *job = job_of(node);
    struct bpsr_codec body = bpsr_reader(bytes, frame->length);
    REQUIRE(is_rank(node) || !node->is_gone);
    switch (frame->kind) {
    case BPSR_FRAME_ROSTER:
        bpsr_code_roster(&body, &node->roster);
        free(node->roster.machine_of);
        node->owes_service = true;
        break;
    case BPSR_FRAME_SERVE:
        node->owes_service = true;
        break;
    case BPSR_FRAME_PLACEMENT:
        if (frame->index != job->epoch)
            follow_placement(job, frame->index, &body);
        node->owes_linked = true;
        node->owes_ready = node->is_started;
        break;
    case BPSR_FRAME_START:
        REQUIRE(!node->is_started);
        node->is_started = true;
        break;
    case BPSR_FRAME_HAND_OVER:
        begin_hand_over(node, frame);
        break;
    case BPSR_FRAME_SETTLED:
        settle(job);
        break;
    default:
        REQUIRE(frame->kind == BPSR_FRAME_WAITING);
        bpsr_code_fault(&body, &node->warning);
        node->warnings++;
    }
    REQUIRE(!body.bad);
}

static void on_started(struct bpsr_placer *placer) {
    struct fake_job *job = BPSR_CONTAINER(placer, struct fake_job, placer);
    REQUIRE(!job->is_started);
    job->is_started = job->is_settled = true;
}

static void on_released(struct bpsr_seat *seat, const struct bpsr_fault *why) {
    struct fake_node *server = node_of(seat);
    REQUIRE(!server->is_gone && fraction_on(server) == 0 && bytes_stored_on(server) == 0);
    server->is_released = server->is_gone = true;
    if (why != NULL)
        server->dismissal = *why;
}

static void on_failed(struct bpsr_placer *placer, const struct bpsr_fault *fault) {
    BPSR_CONTAINER(placer, struct fake_job, placer)->fault = *fault;
}

static void on_unreachable(struct bpsr_seat *reporter, struct bpsr_seat *target,
                           const struct bpsr_fault *fault) {
    job_of(node_of(reporter))->unreachable = node_of(target);
    on_failed(reporter->placer, fault);
}

/* ---- What the nodes do ---- */

static void send_service(struct fake_node *node) {
    struct bpsr_service service = {
        {"host", (uint16_t)(node - job_of(node)->nodes)}, node->cores, node->memory_bytes};
    uint8_t body[sizeof service];
    struct bpsr_codec codec = bpsr_writer(body, sizeof body);
    bpsr_code_service(&codec, &service);
    node->owes_service = false;
    say(node, (struct bpsr_frame){.kind = BPSR_FRAME_SERVING, .length = codec.used}, body);
}

static void send_failed_dial(struct fake_node *rank, const struct bpsr_share *share,
                             enum bpsr_frame_kind kind) {
    struct bpsr_fault fault;
    uint8_t body[sizeof fault];
    struct bpsr_codec codec = bpsr_writer(body, sizeof body);
    bpsr_fail_because(&fault, BPSR_CAUSE_UNREACHABLE, "no route");
    bpsr_code_fault(&codec, &fault);
    say(rank,
        (struct bpsr_frame){
            .kind = kind, .length = codec.used, .value = share->node, .lane = share->first_lane},
        body);
}

static void dial(struct fake_node *rank) {
    struct fake_job *job = job_of(rank);
    const struct bpsr_share *failed = NULL;
    bool is_near = false, hangs = false;
    for (uint32_t i = 0; failed == NULL && i < job->placement.share_count; i++) {
        const struct bpsr_share *share = &job->placement.shares[i];
        const struct fake_node *server = listed_node(job, i);
        is_near = job->placement.dials_near && share->machine == rank->seat.machine;
        hangs |= server->dials == DIALS_HANG;
        if (server->dials == (is_near ? DIALS_FAIL_NEARBY : DIALS_FAIL))
            failed = share;
    }
    rank->owes_linked = failed == NULL && hangs;
    if (failed != NULL)
        send_failed_dial(rank, failed, is_near ? BPSR_FRAME_APART : BPSR_FRAME_UNREACHABLE);
    else if (!hangs)
        say(rank, (struct bpsr_frame){.kind = BPSR_FRAME_LINKED, .index = job->epoch}, NULL);
}

static void reply(struct fake_node *node) {
    if (node->owes_service) {
        send_service(node);
    } else if (node->owes_ready) {
        node->owes_ready = false;
        say(node, (struct bpsr_frame){.kind = BPSR_FRAME_READY, .index = job_of(node)->epoch},
            NULL);
    } else if (node->handed_over_ns != 0 && now_ns(job_of(node)) > node->handed_over_ns) {
        end_hand_over(node);
    } else if (node->owes_linked) {
        dial(node);
    }
}

/* The core's clock is read again only after the test has returned. */
void pass_ticks(struct fake_job *job, int ticks) {
    struct bpsr_core *core = job->placer.core;
    while (ticks-- > 0 && job->fault.status == 0) {
        core->now_ns += TICK_NS;
        EACH_NODE (node, job) {
            if (!node->is_gone && job->fault.status == 0)
                reply(node);
        }
        move_traffic(job);
        while (core->timers.first != NULL && core->timers.first->key <= core->now_ns) {
            struct bpsr_timer *timer = BPSR_CONTAINER(core->timers.first, struct bpsr_timer, node);
            bpsr_timer_stop(core, timer);
            timer->fire(timer);
        }
    }
}

void pass_time(struct fake_job *job, double seconds) {
    pass_ticks(job, (int)lround(seconds / bpsr_seconds(TICK_NS)));
}

/* ---- Members ---- */

static struct fake_node *add_node(struct fake_job *job, enum bpsr_role role, uint32_t host) {
    REQUIRE(job->node_count < MOST_FAKE_NODES);
    struct fake_node *node = &job->nodes[job->node_count++];
    *node = (struct fake_node){
        .seat = {.application = &node->application, .origin = "here"},
        .application = {.role = role, .may_serve = true, .share = BPSR_UNSET, .host.low = host},
        .speed = 1,
        .memory_bytes = 64 * BPSR_GIB,
        .cores = 1};
    return node;
}

void add_ranks(struct fake_job *job, uint32_t machines, uint32_t ranks_each) {
    job->placer.roster.size = machines * ranks_each;
    job->placer.roster.machine_count = machines;
    for (uint32_t rank = 0; rank < machines * ranks_each; rank++) {
        struct fake_node *node = add_node(job, BPSR_ROLE_WORKER, rank % machines);
        job->machine_of[rank] = rank % machines;
        node->seat.local_rank = rank / machines;
        node->seat.local_size = ranks_each;
    }
}

struct fake_node *add_server(struct fake_job *job, double speed) {
    struct fake_node *server = add_node(job, BPSR_ROLE_SERVER, job->node_count);
    server->speed = speed;
    if (job->placer.seat_count > 0)
        bpsr_placer_add(&job->placer, &server->seat);
    return server;
}

void start_placer(struct fake_job *job) {
    struct bpsr_seat *seats[MOST_FAKE_NODES];
    EACH_NODE (node, job)
        seats[node - job->nodes] = &node->seat;
    bpsr_placer_start(&job->placer, seats, job->node_count);
    pass_time(job, 0.1);
}

bool lose_server(struct fake_node *server) {
    server->is_gone = true;
    return bpsr_placer_lose(&server->seat);
}

void leave(struct fake_node *rank) {
    rank->is_gone = true;
    bpsr_placer_note_leaver(&rank->seat);
    bpsr_placer_note_parted(&rank->seat);
}

static void run_on_core(void *context) {
    static const struct bpsr_placer_handler handler = {on_send, on_started, on_released,
                                                       on_unreachable, on_failed};
    static const struct bpsr_log log = {"placer", BPSR_LOG_ERROR, false};
    const struct fake_test *test = context;
    struct fake_job *job = allocate(sizeof *job);
    job->placer = (struct bpsr_placer){.core = test->core,
                                       .log = &log,
                                       .handler = &handler,
                                       .roster.machine_of = job->machine_of,
                                       .partition_bytes = BPSR_UNSET,
                                       .default_share = BPSR_UNSET};
    job->link_bytes_per_second = 500e6 / 8;
    test->core->now_ns = 1000 * BPSR_SECOND;
    test->run(job);
    bpsr_placer_stop(&job->placer);
    bpsr_plan_destroy(&job->plan);
    free(job->placement.shares);
    free(job);
}

void run_fake_test(void **state) {
    struct fake_test *test = *state;
    struct bpsr_reactor *reactor = start_reactor(&(void *){&backends[1]}, 1);
    test->core = &reactor->cores[0];
    run_on(test->core, run_on_core, test);
    stop_reactor(reactor);
}
