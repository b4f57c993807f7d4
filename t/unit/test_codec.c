/* The codec, and the bodies of frames. */
#include "support.h"

#include "net/control.h"

enum {
    ROUNDS = 20,
    MOST_ITEMS = 6,
    ROOM = 4096,
};

union message {
    struct bpsr_application application;
    struct bpsr_roster roster;
    struct bpsr_placement placement;
    struct bpsr_open open;
    struct bpsr_fault fault;
};

static const uint16_t members[] = {7, 16383, 0, 258};

enum kind {
    APPLY,
    ROSTER,
    PLACEMENT,
    OPEN,
    FAULT,
    KINDS,
};

static void code(enum kind kind, struct bpsr_codec *codec, union message *message) {
    if (kind == APPLY)
        bpsr_code_application(codec, &message->application);
    else if (kind == ROSTER)
        bpsr_code_roster(codec, &message->roster);
    else if (kind == PLACEMENT)
        bpsr_code_placement(codec, &message->placement);
    else if (kind == OPEN)
        bpsr_code_open(codec, &message->open);
    else
        bpsr_code_fault(codec, &message->fault);
}

static void release(enum kind kind, union message *message) {
    if (kind == ROSTER)
        free(message->roster.machine_of);
    if (kind == PLACEMENT)
        free(message->placement.shares);
}

static void random_text(struct random *random, char *text, uint32_t capacity) {
    uint32_t length = random_below(random, 3) == 0 ? capacity - 1 : random_below(random, capacity);
    memset(text, 0, capacity);
    for (uint32_t i = 0; i < length; i++)
        text[i] = (char)(' ' + random_below(random, 95));
}

static int32_t maybe(struct random *random, uint32_t least, uint32_t most) {
    return random_below(random, 4) == 0 ? BPSR_UNSET
                                        : (int32_t)(least + random_below(random, most - least + 1));
}

static void invent_application(struct random *random, struct bpsr_application *application) {
    application->role = random_below(random, 2) ? BPSR_ROLE_WORKER : BPSR_ROLE_SERVER;
    application->rank = maybe(random, 0, BPSR_MAX_RANKS - 1);
    application->size = maybe(random, 1, BPSR_MAX_RANKS);
    application->local_rank = maybe(random, 0, BPSR_MAX_RANKS - 1);
    application->local_size = maybe(random, 1, BPSR_MAX_RANKS);
    application->machine_id = maybe(random, 0, BPSR_MAX_RANKS - 1);
    application->machine_count = maybe(random, 1, BPSR_MAX_RANKS);
    application->server_count = maybe(random, 0, BPSR_MAX_SERVERS);
    application->partition_bytes = maybe(random, 1, BPSR_MAX_PARTITION_BYTES);
    application->may_serve = (int32_t)random_below(random, 2);
    application->asynchronous = maybe(random, 0, 1);
    application->share = maybe(random, 1, BPSR_LARGEST_SHARE);
    application->process = (int32_t)random_below(random, INT32_MAX);
    random_fill(random, &application->machine, sizeof application->machine);
    random_text(random, application->host_name, sizeof application->host_name);
}

static void invent_roster(struct random *random, struct bpsr_roster *roster) {
    random_fill(random, &roster->job, sizeof roster->job);
    roster->size = 1 + random_below(random, MOST_ITEMS);
    roster->node = random_below(random, roster->size);
    roster->serves = random_below(random, 2);
    roster->local_size = 1 + random_below(random, roster->size);
    roster->local_rank = random_below(random, roster->local_size);
    roster->machine_count = 1 + random_below(random, roster->size);
    roster->server_count = random_below(random, BPSR_MAX_SERVERS);
    roster->machine_of = allocate(roster->size * sizeof(uint32_t));
    for (uint32_t rank = 0; rank < roster->size; rank++)
        roster->machine_of[rank] = random_below(random, roster->machine_count);
}

static void invent_placement(struct random *random, struct bpsr_placement *placement) {
    placement->partition_bytes = 1 + random_below(random, BPSR_MAX_PARTITION_BYTES);
    placement->local_lanes = random_below(random, BPSR_MAX_CORES + 1);
    placement->sums_locally = random_below(random, 2);
    placement->dials_near = random_below(random, 2);
    placement->wants_rates = random_below(random, 2);
    placement->server_count = random_below(random, BPSR_MAX_SERVERS);
    placement->share_count = 1 + random_below(random, MOST_ITEMS);
    placement->shares = allocate(placement->share_count * sizeof(struct bpsr_share));
    for (uint32_t i = 0; i < placement->share_count; i++) {
        struct bpsr_share *share = &placement->shares[i];
        share->node = random_below(random, BPSR_MAX_RANKS);
        share->machine = i < 4 ? i / 2 : BPSR_NO_MACHINE;
        share->weight = i % 2 ? 0 : 1 + random_below(random, 1 << 24);
        share->first_lane = 1 + i * BPSR_MAX_CORES;
        share->service.memory_bytes = random_next(random);
        share->service.lane_count = 1 + random_below(random, BPSR_MAX_CORES);
        share->service.endpoint.port = (uint16_t)random_next(random);
        random_text(random, share->service.endpoint.host, BPSR_TEXT_BYTES);
    }
}

static void invent_home(struct random *random, struct bpsr_open *open) {
    open->timeout_ms = (uint32_t)random_next(random);
    open->waited_ms = (uint32_t)random_next(random);
    open->balance = random_next(random);
    random_text(random, open->refusal, BPSR_REFUSAL_BYTES);
    open->members = random_below(random, 2) ? members : NULL;
}

static void invent_open(struct random *random, struct bpsr_open *open) {
    size_t plain_bytes = offsetof(struct bpsr_description, compressor);
    random_fill(random, open, offsetof(struct bpsr_open, machine) + sizeof open->machine);
    open->part_count = (uint16_t)(1 + random_below(random, BPSR_COUNT(members)));
    open->circle = random_next(random);
    if (open->flags & BPSR_OPEN_HOME)
        invent_home(random, open);
    if (open->description.compressor.method == BPSR_METHOD_NONE || random_below(random, 2))
        memset((char *)&open->description + plain_bytes, 0, sizeof open->description - plain_bytes);
    if (open->flags & BPSR_OPEN_ANCHORED)
        random_fill(random, &open->anchor, sizeof open->anchor);
    if (open->flags & (BPSR_OPEN_ANCHORED | BPSR_OPEN_AGREES))
        random_fill(random, &open->draw, sizeof open->draw);
}

static struct bpsr_node_id invent_node(struct random *random) {
    uint32_t kind = random_below(random, BPSR_NODE_SCHEDULER + 1);
    return (struct bpsr_node_id){kind, (uint32_t)random_next(random)};
}

static void invent(enum kind kind, struct random *random, union message *message) {
    memset(message, 0, sizeof *message);
    if (kind == APPLY) {
        invent_application(random, &message->application);
    } else if (kind == ROSTER) {
        invent_roster(random, &message->roster);
    } else if (kind == PLACEMENT) {
        invent_placement(random, &message->placement);
    } else if (kind == OPEN) {
        invent_open(random, &message->open);
    } else {
        message->fault.status = BPSR_ERR_ARGUMENT - (int)random_below(random, 10);
        message->fault.cause = random_below(random, BPSR_CAUSE_COUNT);
        message->fault.culprit = invent_node(random);
        message->fault.reporter = invent_node(random);
        random_text(random, message->fault.text, BPSR_FAULT_BYTES);
        message->fault.guess_offset =
            (uint16_t)random_below(random, strlen(message->fault.text) + 1);
    }
}

static void expect_equal(enum kind kind, const union message *a, const union message *b) {
    if (kind == ROSTER) {
        assert_memory_equal(a, b, offsetof(struct bpsr_roster, machine_of));
        assert_memory_equal(a->roster.machine_of, b->roster.machine_of,
                            a->roster.size * sizeof(uint32_t));
    } else if (kind == PLACEMENT) {
        assert_memory_equal(a, b, offsetof(struct bpsr_placement, shares));
        assert_memory_equal(a->placement.shares, b->placement.shares,
                            a->placement.share_count * sizeof(struct bpsr_share));
    } else {
        assert_memory_equal(a, b, sizeof *a);
    }
}

/* From an exactly sized copy, so that AddressSanitizer sees a read past the end. */
static bool reads(enum kind kind, const uint8_t *bytes, size_t length, union message *message) {
    void *copy = memcpy(allocate(length), bytes, length);
    struct bpsr_codec reader = bpsr_reader(copy, length);
    memset(message, 0, sizeof *message);
    code(kind, &reader, message);
    /* The members are a view into the copy. */
    if (kind == OPEN && !reader.bad && message->open.members != NULL) {
        uint16_t read[ROOM / sizeof(uint16_t)];
        size_t member_bytes = message->open.part_count * sizeof *read;
        memcpy(read, message->open.members, member_bytes);
        bool are_same = member_bytes <= sizeof members && memcmp(read, members, member_bytes) == 0;
        message->open.members = are_same ? members : NULL;
    }
    free(copy);
    REQUIRE(reader.used <= length);
    return !reader.bad;
}

static size_t write_message(enum kind kind, union message *message, uint8_t bytes[ROOM]) {
    struct bpsr_codec writer = bpsr_writer(bytes, ROOM);
    code(kind, &writer, message);
    REQUIRE(!writer.bad);
    return writer.used;
}

static void test_fields_are_little_endian_and_text_has_a_length(void **state) {
    (void)state;
    uint8_t bytes[9];
    uint32_t number = 0x01020304;
    char text[8] = "a\nc", small[3];
    struct bpsr_codec codec = bpsr_writer(bytes, sizeof bytes);
    BPSR_CODE(&codec, number);
    BPSR_CODE_TEXT(&codec, text);
    assert_false(codec.bad);
    assert_memory_equal(bytes, "\4\3\2\1\3\0a\nc", sizeof bytes);

    codec = bpsr_reader(bytes + 4, 5);
    BPSR_CODE_TEXT(&codec, text);
    assert_true(!codec.bad && strlen(text) == 3 && text[1] != '\n');
    BPSR_CODE(&codec, number);
    assert_true(codec.bad && number == 0);

    codec = bpsr_reader(bytes + 4, 5);
    BPSR_CODE_TEXT(&codec, small);
    assert_true(codec.bad && small[0] == '\0');
}

static void test_messages_survive_a_round_trip_but_no_truncation(void **state) {
    (void)state;
    struct random random = random_stream(0);
    union message sent, got;
    uint8_t bytes[ROOM];
    for (int round = 0; round < ROUNDS * KINDS; round++) {
        enum kind kind = round % KINDS;
        invent(kind, &random, &sent);
        size_t length = write_message(kind, &sent, bytes);
        REQUIRE(kind != OPEN || length <= BPSR_OPEN_BYTES);
        REQUIRE(reads(kind, bytes, length, &got));
        expect_equal(kind, &sent, &got);
        release(kind, &got);
        for (size_t cut = 0; cut < length; cut++) {
            REQUIRE(!reads(kind, bytes, cut, &got));
            release(kind, &got);
            struct bpsr_codec writer = bpsr_writer(allocate(cut), cut);
            code(kind, &writer, &sent);
            free(writer.bytes);
            REQUIRE(writer.bad && writer.used <= cut);
        }
        release(kind, &sent);
    }
}

static void check_ranges(enum kind kind, const union message *message) {
    const struct bpsr_placement *placement = &message->placement;
    uint64_t weight = 0;
    if (kind == APPLY)
        REQUIRE(message->application.rank >= BPSR_UNSET &&
                message->application.rank < BPSR_MAX_RANKS && message->application.size != 0 &&
                message->application.size <= BPSR_MAX_RANKS);
    for (uint32_t rank = 0; kind == ROSTER && rank < message->roster.size; rank++)
        REQUIRE(message->roster.machine_of[rank] < message->roster.machine_count);
    for (uint32_t i = 0; kind == PLACEMENT && i < placement->share_count; i++) {
        assert_in_range(placement->partition_bytes, 1, BPSR_MAX_PARTITION_BYTES);
        assert_in_range(placement->shares[i].service.lane_count, 1, BPSR_MAX_CORES);
        assert_in_range(placement->local_lanes, 0, BPSR_MAX_CORES);
        assert_in_range(placement->shares[i].first_lane, 1, INT32_MAX);
        REQUIRE(i == 0 || placement->shares[i].machine >= placement->shares[i - 1].machine);
        weight += placement->shares[i].weight;
    }
    REQUIRE(kind != PLACEMENT || weight > 0);
    if (kind == FAULT)
        REQUIRE(message->fault.status < BPSR_PENDING &&
                bpsr_status_name(message->fault.status) != NULL);
}

static void test_a_damaged_message_is_refused_or_in_range(void **state) {
    (void)state;
    struct random random = random_stream(1);
    union message message;
    uint8_t bytes[ROOM];
    for (int round = 0; round < 1000 * KINDS; round++) {
        enum kind kind = round % KINDS;
        invent(kind, &random, &message);
        size_t length = write_message(kind, &message, bytes);
        release(kind, &message);
        size_t word = random_below(&random, (uint32_t)bpsr_min((int64_t)length / 4, 16));
        const uint32_t values[] = {0, 1, UINT32_MAX, (uint32_t)random_next(&random)};
        memcpy(bytes + 4 * word, &values[random_below(&random, 4)], 4);
        if (reads(kind, bytes, length, &message))
            check_ranges(kind, &message);
        release(kind, &message);
    }
}

static void test_pieces_tile_a_partition(void **state) {
    (void)state;
    struct random random = random_stream(2);
    assert_int_equal(bpsr_piece_count(0, 1024), 1);
    for (int round = 0; round < 500; round++) {
        uint32_t piece = 1 + random_below(&random, BPSR_MAX_PIECE_BYTES);
        uint32_t bytes = round % 2 ? piece * (1 + round) : 1 + random_below(&random, piece * 50);
        uint32_t count = 0;
        for (uint32_t offset = 0; offset < bytes; offset += piece, count++) {
            REQUIRE(bpsr_piece_offset(bytes, piece, count) == offset);
            REQUIRE(bpsr_piece_span(bytes, piece, count, count + 1) ==
                    bpsr_min(piece, bytes - offset));
        }
        assert_int_equal(bpsr_piece_count(bytes, piece), count);
        assert_int_equal(bpsr_piece_span(bytes, piece, 0, UINT32_MAX), bytes);
    }
}

static void test_a_fault_with_impossible_facts_is_refused(void **state) {
    (void)state;
    static const struct bpsr_fault faults[] = {
        {.status = BPSR_ERR_PEER, .cause = BPSR_CAUSE_COUNT},
        {.status = BPSR_ERR_PEER, .culprit.kind = BPSR_NODE_SCHEDULER + 1},
        {.status = BPSR_ERR_PEER, .reporter.kind = BPSR_NODE_SCHEDULER + 1},
        {.status = BPSR_ERR_PEER, .guess_offset = 4, .text = "abc"},
    };
    for (size_t i = 0; i < BPSR_COUNT(faults); i++) {
        struct bpsr_fault fault = faults[i];
        uint8_t bytes[ROOM];
        struct bpsr_codec writer = bpsr_writer(bytes, sizeof bytes);
        bpsr_code_fault(&writer, &fault);
        struct bpsr_codec reader = bpsr_reader(bytes, writer.used);
        bpsr_code_fault(&reader, &fault);
        assert_true(reader.bad && reader.used == writer.used);
    }
}

static void test_rewording_keeps_facts_that_a_new_fault_lacks(void **state) {
    (void)state;
    struct bpsr_fault fault;
    assert_int_equal(bpsr_fail_because(&fault, BPSR_CAUSE_SILENT, "a, so b"), BPSR_ERR_PEER);
    fault.culprit = (struct bpsr_node_id){BPSR_NODE_RANK, 3};
    bpsr_fault_add_guess(&fault, "c");
    assert_string_equal(fault.text, "a, so b, so c");
    bpsr_fault_drop_guess(&fault);
    assert_int_equal(bpsr_fault_reword(&fault, "(%s)", fault.text), BPSR_ERR_PEER);
    assert_string_equal(fault.text, "(a, so b)");
    assert_true(fault.cause == BPSR_CAUSE_SILENT && fault.culprit.number == 3);
    bpsr_fail(&fault, BPSR_ERR_CONFIG, "d");
    assert_true(fault.cause == BPSR_CAUSE_NONE && fault.culprit.kind == BPSR_NODE_NONE);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_fields_are_little_endian_and_text_has_a_length),
        cmocka_unit_test(test_a_fault_with_impossible_facts_is_refused),
        cmocka_unit_test(test_rewording_keeps_facts_that_a_new_fault_lacks),
        cmocka_unit_test(test_messages_survive_a_round_trip_but_no_truncation),
        cmocka_unit_test(test_a_damaged_message_is_refused_or_in_range),
        cmocka_unit_test(test_pieces_tile_a_partition),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
