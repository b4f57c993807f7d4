/* A call's buffers: what goes into them, and what must come out.
 *
 * A block repeats a run of random values whose length is a prime. Partitions and pieces begin at
 * multiples of 1024 bytes, so one in the wrong place shows, and the slow reference arithmetic has
 * only one run to work out. */
#include "scenario.h"

#include <string.h>

#include "../kernels/reference.h"
#include "kernel/sanitizer.h"

enum {
    RUN_ELEMENTS = 127,
    RUN_BYTES = RUN_ELEMENTS * sizeof(uint64_t),
    UNWRITTEN = 0xcd,
    RETIRED = 0xdd,
};

const struct flow flows[] = {
    [PUSH_PULL] = {"push-pull", EVERYBODY, EVERYBODY, .combines = true},
    [BROADCAST] = {"broadcast", ROOT, EVERYBODY, .combines = false},
    [BARRIER] = {.name = "barrier"},
    [REDUCE] = {"reduce", EVERYBODY, ROOT, .combines = true},
    [ALL_GATHER] = {"all-gather", EVERYBODY, EVERYBODY, .block_per_giver = true},
    [REDUCE_SCATTER] = {"reduce-scatter", EVERYBODY, EVERYBODY, false, true, true},
    [GATHER] = {"gather", EVERYBODY, ROOT, .block_per_giver = true},
    [SCATTER] = {"scatter", ROOT, EVERYBODY, .block_per_taker = true},
    [ALL_TO_ALL] = {"all-to-all", EVERYBODY, EVERYBODY, true, true, false},
    [SEND] = {.name = "send", .givers = EVERYBODY},
    [RECEIVE] = {.name = "receive", .takers = EVERYBODY},
    [JOIN] = {.name = "join"},
};

static bool includes(enum party party, const struct call *call) {
    return party == EVERYBODY || (party == ROOT && call->member == call->terms.root);
}

static size_t element_bytes(const struct call *call) {
    return reference_type_bytes(call->terms.type);
}

size_t tensors_block_count(const struct call *call, int giver, int taker) {
    const struct flow *flow = &flows[call->terms.kind];
    size_t count = call->terms.count;
    if (call->terms.uneven && (flow->block_per_giver || flow->block_per_taker)) {
        uint64_t lot = mix(mix(call->operation->salt, flow->block_per_giver ? giver : 0),
                           flow->block_per_taker ? taker : 0);
        count = lot % 5 == 0 ? 0 : lot / 5 % (count + 1);
    }
    return count + call->terms.excess;
}

/* ---- Values ---- */

/* Floats lie between 0.25 and 4, so that every input and the order of sums show in the result. */
static uint64_t element(const struct call *call, int giver, int taker, size_t index) {
    uint64_t block = (uint64_t)giver << 16 | (flows[call->terms.kind].block_per_taker ? taker : 0);
    uint64_t bits = mix(call->operation->salt + index, block << 1 | 1);
    int width = 8 * (int)element_bytes(call), fraction = reference_fraction_bits(call->terms.type);
    if (call->terms.type == BPSR_BOOL)
        return bits % 3 == 0 ? 0 : bits >> 56;
    if (fraction == 0)
        return bits >> (64 - width);
    uint64_t exponent = (UINT64_C(1) << (width - fraction - 2)) - 3 + (bits >> 61) % 4;
    return bits >> 63 << (width - 1) | exponent << fraction |
           (bits & ((UINT64_C(1) << fraction) - 1));
}

static size_t run_length(size_t count) {
    return count < RUN_ELEMENTS ? count : RUN_ELEMENTS;
}

static void make_run(const struct call *call, int giver, int taker, uint8_t *run) {
    size_t length = run_length(tensors_block_count(call, giver, taker)), size = element_bytes(call);
    for (size_t i = 0; i < length; i++)
        memcpy(run + i * size, &(uint64_t){element(call, giver, taker, i)}, size);
}

/* Lists the givers in the order of bpsr(7), and then NONE for each that an average counts as
 * zeros. Returns how many. */
static int line_up(const struct scenario *scenario, const struct call *call, int *givers,
                   struct bpsr_reduction *reduction, uint32_t *machine_sizes) {
    const struct operation *operation = call->operation;
    const struct group *group = group_of(scenario, operation);
    int count = 0, last_host = NONE;
    for (int position = 0; position < scenario->size; position++) {
        const struct node *node = &scenario->nodes[scenario->summing_order[position]];
        for (int i = 0; i < operation->call_count; i++) {
            if (group->ranks[operation->calls[i].member] != node->rank)
                continue;
            reduction->machine_count += node->host != last_host;
            machine_sizes[reduction->machine_count - 1]++;
            givers[count++] = operation->calls[i].member;
            last_host = node->host;
        }
    }
    while (call->terms.rule == BPSR_AVG && count < group->size) {
        machine_sizes[reduction->machine_count++] = 1;
        givers[count++] = NONE;
    }
    return count;
}

static uint8_t *make_combined_run(const struct scenario *scenario, const struct call *call) {
    uint8_t *run = sim_allocate(RUN_BYTES);
    int *givers = sim_allocate(scenario->size * sizeof *givers);
    uint32_t *machine_sizes = sim_allocate(scenario->size * sizeof *machine_sizes);
    uint64_t *elements = sim_allocate(scenario->size * sizeof *elements);
    struct bpsr_reduction reduction = {call->terms.type, call->terms.rule, 0, machine_sizes, NULL};
    int count = line_up(scenario, call, givers, &reduction, machine_sizes);
    size_t length = run_length(tensors_block_count(call, 0, call->member));
    for (size_t index = 0; index < length; index++) {
        for (int i = 0; i < count; i++)
            elements[i] = givers[i] != NONE ? element(call, givers[i], call->member, index) : 0;
        memcpy(run + index * element_bytes(call),
               &(uint64_t){reference_reduce(&reduction, elements)}, element_bytes(call));
    }
    return run;
}

/* ---- Blocks. Each function returns the block's bytes. ---- */

static size_t fill_block(const struct call *call, int taker, uint8_t *block) {
    size_t bytes = tensors_block_count(call, call->member, taker) * element_bytes(call);
    make_run(call, call->member, taker, block);
    for (size_t done = RUN_ELEMENTS * element_bytes(call); done < bytes; done *= 2)
        memcpy(block + done, block, done < bytes - done ? done : bytes - done);
    return bytes;
}

static size_t compare_block(const struct call *call, const char *which, int giver, int taker,
                            const uint8_t *block, const uint8_t *run) {
    size_t size = element_bytes(call), count = tensors_block_count(call, giver, taker);
    size_t bytes = count * size, run_bytes = run_length(count) * size;
    if (memcmp(block, run, run_bytes) == 0 &&
        memcmp(block + run_bytes, block, bytes - run_bytes) == 0)
        return bytes;
    size_t index = 0;
    while (memcmp(block + index * size, run + index % RUN_ELEMENTS * size, size) == 0)
        index++;
    unsigned long long found = 0, wanted = 0;
    memcpy(&found, block + index * size, size);
    memcpy(&wanted, run + index % RUN_ELEMENTS * size, size);
    sim_fail("wrong result: in the %s of %s, element %zu of %zu (giver %d, taker %d) is %#llx, "
             "not %#llx",
             which, call_label(call).text, index, count, giver, taker, found, wanted);
}

static size_t compare_copy(const struct call *call, const char *which, int giver, int taker,
                           const uint8_t *block) {
    uint8_t run[RUN_BYTES];
    make_run(call, giver, taker, run);
    return compare_block(call, which, giver, taker, block, run);
}

/* ---- Buffers ---- */

/* Sets the size of one side, and returns where the rank's own block lies in it. */
static size_t measure(const struct call *call, struct buffer *buffer, int blocks) {
    size_t own_offset = 0;
    bool is_input = buffer == &call->in;
    if (blocks > 1 && (call->terms.uneven || call->priority % 2 != 0))
        buffer->counts = sim_allocate(blocks * sizeof(size_t));
    for (int block = 0; block < blocks; block++) {
        int other = blocks > 1 ? block : call->member;
        size_t count = is_input ? tensors_block_count(call, call->member, other)
                                : tensors_block_count(call, other, call->member);
        if (buffer->counts != NULL)
            buffer->counts[block] = count;
        if (other == call->member)
            own_offset = buffer->bytes;
        buffer->bytes += count * element_bytes(call);
    }
    return own_offset;
}

static void allocate(struct buffer *buffer, struct buffer *owned, struct dice *dice) {
    size_t misalignment = dice_one_in(dice, 4) ? (size_t)dice_below(dice, 8) : 0;
    owned->bytes = misalignment + buffer->bytes;
    owned->start = memset(sim_allocate(owned->bytes), UNWRITTEN, owned->bytes);
    buffer->start = owned->start + misalignment;
}

void tensors_prepare(const struct scenario *scenario, struct call *call, struct dice *dice) {
    const struct flow *flow = &flows[call->terms.kind];
    int members = group_of(scenario, call->operation)->size;
    bool gives = includes(flow->givers, call), takes = includes(flow->takers, call);
    int in_blocks = !gives ? 0 : flow->block_per_taker ? members : 1;
    int out_blocks = !takes ? 0 : flow->block_per_giver ? members : 1;
    size_t own_in = measure(call, &call->in, in_blocks);
    size_t own_out = measure(call, &call->out, out_blocks);
    call->is_in_place = gives && takes && call->terms.kind != ALL_TO_ALL &&
                        (call->is_in_place || call->terms.kind == BROADCAST);
    if (gives && !(call->is_in_place && flow->block_per_giver))
        allocate(&call->in, &call->owned[0], dice);
    if (takes && !(call->is_in_place && !flow->block_per_giver))
        allocate(&call->out, &call->owned[1], dice);
    if (call->is_in_place && flow->block_per_giver)
        call->in.start = call->out.start + own_out;
    else if (call->is_in_place)
        call->out.start = call->in.start + own_in;
    uint8_t *block = call->in.start;
    for (int taker = 0; taker < in_blocks; taker++)
        block += fill_block(call, taker, block);
}

static void check_output(const struct scenario *scenario, struct call *call) {
    const struct flow *flow = &flows[call->terms.kind];
    struct operation *operation = call->operation;
    const uint8_t *block = call->out.start;
    if (flow->combines) {
        if (operation->combined == NULL || flow->block_per_taker)
            operation->combined = make_combined_run(scenario, call);
        compare_block(call, "output", 0, call->member, block, operation->combined);
    } else if (flow->block_per_giver) {
        for (int giver = 0; giver < group_of(scenario, operation)->size; giver++)
            block += compare_copy(call, "output", giver, call->member, block);
    } else {
        compare_copy(call, "output", flow->givers == ROOT ? call->terms.root : call->found_peer,
                     call->member, block);
    }
}

void tensors_check(const struct scenario *scenario, struct call *call) {
    if (call->status == 0 && call->out.start != NULL)
        check_output(scenario, call);
    if (call->in.start == NULL || call->is_in_place)
        return;
    const uint8_t *block = call->in.start;
    for (int taker = 0; block < call->in.start + call->in.bytes; taker++)
        block += compare_copy(call, "input", call->member, taker, block);
}

void tensors_retire(struct call *call) {
    for (size_t i = 0; i < BPSR_COUNT(call->owned); i++) {
        if (call->owned[i].start == NULL)
            continue;
        memset(call->owned[i].start, RETIRED, call->owned[i].bytes);
        sanitizer_forbid(call->owned[i].start, call->owned[i].bytes);
    }
}

void tensors_check_retired(const struct call *call) {
    for (size_t i = 0; i < BPSR_COUNT(call->owned); i++) {
        const struct buffer *owned = &call->owned[i];
        sanitizer_allow(owned->start, owned->bytes);
        if (owned->bytes > 0 && (owned->start[0] != RETIRED ||
                                 memcmp(owned->start, owned->start + 1, owned->bytes - 1) != 0))
            sim_fail("a buffer of %s was written after it had finished", call_label(call).text);
    }
}
