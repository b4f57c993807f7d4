/* Makes up the operations, and the order in which each rank calls and waits.
 *
 * Operations come in rounds. A rank makes all its calls of a round before it waits for any
 * operation of that round, so a program can't deadlock, whatever order each rank chooses. */
#include "scenario.h"

#include "ops/reduce.h"

enum {
    MOST_ROUNDS = 5,
    MOST_PER_ROUND = 6,
    MOST_BOARD_ROUNDS = 40,
    MOST_PER_FEATURE = 2,
    MOST_SENDERS = 4,
    MOST_PARTITIONS = 48,
    /* An operation's bytes are divided among so many more ranks. */
    USUAL_RANKS = 8,
};

struct author {
    struct scenario *scenario;
    struct dice *dice;
    int round;
    int64_t usual_least_bytes, most_bytes;
    int mismatch_odds, most_priority;
    struct {
        struct operation *join; /* The one that some members have called, but not all. */
        bool *has_joined;
        int free_from_round; /* Until then, a join is still being waited for. */
    } groups[MOST_GROUPS];
};

/* ---- Parts of operations ---- */

static size_t choose_count(const struct author *author, const struct terms *terms, int members) {
    /* Where the engine changes its ways. */
    static const int64_t edges[] = {1024, 4096, 8192, 65536, 262144};
    struct dice *dice = author->dice;
    int64_t bytes =
        dice_spread(dice, dice_one_in(dice, 3) ? 1 : author->usual_least_bytes, author->most_bytes);
    int64_t element_bytes = (int64_t)bpsr_type_size(terms->type);
    if (dice_one_in(dice, 20))
        return 0;
    if (dice_one_in(dice, 8)) {
        bytes = edges[dice_below(dice, BPSR_COUNT(edges))];
        bytes = bpsr_min(bytes + dice_between(dice, -1, 1) * element_bytes, author->most_bytes);
    }
    const struct flow *flow = &flows[terms->kind];
    if (flow->block_per_giver || flow->block_per_taker)
        bytes /= members > USUAL_RANKS ? members : 2;
    return (size_t)((bytes + element_bytes - 1) / element_bytes);
}

static struct terms choose_terms(const struct author *author, enum kind kind, int members) {
    struct dice *dice = author->dice;
    struct terms terms = {.kind = kind};
    do {
        terms.type = (bpsr_type)dice_between(dice, BPSR_FLOAT16,
                                             dice_one_in(dice, 2) ? BPSR_FLOAT64 : BPSR_BOOL);
        terms.rule =
            (bpsr_rule)dice_between(dice, BPSR_SUM, dice_one_in(dice, 2) ? BPSR_AVG : BPSR_BXOR);
    } while (!bpsr_rule_applies(terms.rule, terms.type));
    terms.root = dice_below(dice, members);
    terms.count = choose_count(author, &terms, members);
    terms.uneven = dice_one_in(dice, 2);
    terms.layout = dice_one_in(dice, 4) ? dice_roll(dice) : 0;
    return terms;
}

static struct operation *add_operation(const struct author *author, int group, int most_calls) {
    static const char *const names[] = {NULL, NULL, "a", "b", "c", "d", "e", "f"};
    struct scenario *scenario = author->scenario;
    struct operation *operation = &scenario->operations[scenario->operation_count];
    *operation = (struct operation){.number = scenario->operation_count++,
                                    .group = group,
                                    .round = author->round,
                                    .calls = sim_allocate(most_calls * sizeof(struct call))};
    operation->salt = dice_roll(author->dice);
    operation->name =
        names[dice_below(author->dice, scenario->suits_board ? 5 : BPSR_COUNT(names))];
    return operation;
}

static struct call *add_call(const struct author *author, struct operation *operation, int member,
                             struct terms terms) {
    struct call *call = &operation->calls[operation->call_count++];
    *call = (struct call){
        .operation = operation, .terms = terms, .member = member, .round = author->round};
    call->priority = (int)dice_between(author->dice, -author->most_priority, author->most_priority);
    call->is_in_place = dice_one_in(author->dice, 3);
    call->is_queued = dice_one_in(author->dice, author->scenario->suits_board ? 100 : 8);
    return call;
}

/* Now and then, makes one call differ from the others, or be refused. */
static void maybe_spoil(const struct author *author, struct operation *operation) {
    struct dice *dice = author->dice;
    if (operation->call_count < 2 || !dice_one_in(dice, author->mismatch_odds))
        return;
    struct call *call = &operation->calls[dice_below(dice, operation->call_count)];
    struct terms *terms = &call->terms;
    const struct flow *flow = &flows[terms->kind];
    int members = group_of(author->scenario, operation)->size, way = dice_below(dice, 7);
    operation->is_mismatched = true;
    if (way == 0)
        call->is_invalid = true;
    else if (way == 1 && terms->kind < COLLECTIVE_KINDS)
        terms->kind = (terms->kind + 1 + dice_below(dice, COLLECTIVE_KINDS - 1)) % COLLECTIVE_KINDS;
    else if (way == 2 && flow->combines)
        terms->rule = terms->rule == BPSR_SUM ? BPSR_MAX : BPSR_SUM;
    else if (way == 3 && (flow->givers == ROOT || flow->takers == ROOT))
        terms->root = (terms->root + 1 + dice_below(dice, members - 1)) % members;
    else if (way == 4 && terms->kind != BARRIER)
        terms->type = terms->type == BPSR_INT16 ? BPSR_INT32 : BPSR_INT16;
    else if (way == 5 && terms->kind != BARRIER)
        terms->excess = 1 + choose_count(author, terms, members);
    else
        terms->layout++;
}

/* ---- Operations. Each may decline, and add nothing. ---- */

static void add_collective(struct author *author, int group) {
    struct dice *dice = author->dice;
    struct operation *join = author->groups[group].join;
    if (author->round < author->groups[group].free_from_round)
        return;
    int members = author->scenario->groups[group].size;
    enum kind kind = dice_one_in(dice, join != NULL ? 8 : 1) && !dice_one_in(dice, 4)
                         ? (enum kind)dice_below(dice, COLLECTIVE_KINDS)
                         : PUSH_PULL;
    struct terms terms = choose_terms(author, kind, members);
    struct operation *operation = add_operation(author, group, members);
    for (int member = 0; member < members; member++) {
        if (join == NULL || !author->groups[group].has_joined[member])
            add_call(author, operation, member, terms);
    }
    operation->excuse = join;
    operation->is_mismatched = join != NULL && kind != PUSH_PULL;
    maybe_spoil(author, operation);
}

static void add_pair(struct author *author, struct operation *operation, struct terms terms,
                     int source, int destination) {
    terms.kind = SEND;
    add_call(author, operation, source, terms)->peer = destination;
    terms.kind = RECEIVE;
    add_call(author, operation, destination, terms)->peer = source;
}

static void add_message(struct author *author, int group) {
    int members = author->scenario->groups[group].size;
    if (members < 2)
        return;
    int source = dice_below(author->dice, members);
    int destination = (source + 1 + dice_below(author->dice, members - 1)) % members;
    struct operation *operation = add_operation(author, group, 2);
    operation->tag = -dice_below(author->dice, 2);
    add_pair(author, operation, choose_terms(author, SEND, members), source, destination);
    maybe_spoil(author, operation);
}

/* Several members send to one, whose later receives take any source. */
static void add_messages_from_any(struct author *author, int group) {
    const struct group *members = &author->scenario->groups[group];
    int destination = dice_below(author->dice, members->size);
    struct terms terms = choose_terms(author, SEND, members->size);
    struct operation *operation = add_operation(author, group, 2 * MOST_SENDERS);
    operation->tag = 1 + operation->number;
    bool names_source = dice_one_in(author->dice, 3);
    for (int i = 1; i < members->size && i <= MOST_SENDERS; i++) {
        int source = (destination + i) % members->size;
        /* Such a receive rightly waits for as long as any other member might send. */
        if (members->ranks[source] == author->scenario->leaver && members->size > 2)
            continue;
        add_pair(author, operation, terms, source, destination);
        if (!names_source)
            operation->calls[operation->call_count - 1].peer = BPSR_ANY_SOURCE;
        names_source = false;
    }
}

/* One member sends twice, and only the second receive names it. That must not overtake the first.
 */
static void add_message_behind_any(struct author *author, int group) {
    const struct group *members = &author->scenario->groups[group];
    int source = dice_below(author->dice, members->size);
    if (members->size < 2 || members->ranks[source] == author->scenario->leaver)
        return;
    struct operation *first = add_operation(author, group, 2);
    struct operation *second = add_operation(author, group, 2);
    second->name = first->name;
    second->tag = first->tag = 1 + first->number;
    int destination = (source + 1) % members->size;
    add_pair(author, first, choose_terms(author, SEND, members->size), source, destination);
    add_pair(author, second, choose_terms(author, SEND, members->size), source, destination);
    first->calls[1].peer = BPSR_ANY_SOURCE;
}

static void join_member(struct author *author, int group, int member) {
    int members = author->scenario->groups[group].size;
    struct operation **join = &author->groups[group].join;
    if (*join == NULL) {
        *join = add_operation(author, group, members);
        author->groups[group].has_joined = sim_allocate(members * sizeof(bool));
    }
    if (author->groups[group].has_joined[member])
        return;
    author->groups[group].has_joined[member] = true;
    add_call(author, *join, member, (struct terms){.kind = JOIN});
    if ((*join)->call_count < members)
        return;
    (*join)->round = author->round;
    author->groups[group].free_from_round = author->round + 1;
    *join = NULL;
}

static void finish_join(struct author *author, int group) {
    for (int member = 0; author->groups[group].join != NULL; member++)
        join_member(author, group, member);
}

static void add_joiner(struct author *author, int group) {
    if (author->round >= author->groups[group].free_from_round)
        join_member(author, group, dice_below(author->dice, author->scenario->groups[group].size));
}

/* Each seed uses only some, so that rare ones meet one another more often. */
static const struct feature {
    void (*add)(struct author *author, int group);
    int weight;
    int seeds_in_4;
} features[] = {
    {add_collective, 12, 4},        {add_message, 4, 2}, {add_messages_from_any, 2, 2},
    {add_message_behind_any, 1, 2}, {add_joiner, 3, 2},
};

/* ---- The whole job ---- */

static void make_groups(struct scenario *scenario) {
    struct dice *dice = &scenario->dice;
    scenario->group_count = dice_one_in(dice, 2) ? 1 : (int)dice_between(dice, 2, MOST_GROUPS);
    for (int i = 0; i < scenario->group_count; i++) {
        int *ranks = sim_allocate(scenario->size * sizeof(int));
        for (int rank = 0; rank < scenario->size; rank++) {
            int place = i == 0 ? rank : dice_below(dice, rank + 1);
            ranks[rank] = ranks[place];
            ranks[place] = rank;
        }
        int size = i == 0 ? scenario->size : 1 + dice_below(dice, scenario->size);
        scenario->groups[i] = (struct group){.size = size, .ranks = ranks};
    }
}

static void make_operations(struct author *author) {
    struct scenario *scenario = author->scenario;
    struct dice *dice = author->dice;
    int weights[BPSR_COUNT(features)], total = 0;
    for (size_t i = 0; i < BPSR_COUNT(features); i++)
        total += weights[i] = dice_below(dice, 4) < features[i].seeds_in_4 ? features[i].weight : 0;
    if (scenario->suits_board) {
        total += 3 * weights[0];
        weights[0] *= 4;
    }
    scenario->operations = sim_allocate((size_t)MOST_BOARD_ROUNDS * MOST_PER_ROUND *
                                        MOST_PER_FEATURE * sizeof(struct operation));
    /* A large job takes so long to start that it should do plenty. */
    int rounds = scenario->size > USUAL_RANKS ? MOST_ROUNDS : 1 + dice_below(dice, MOST_ROUNDS);
    if (scenario->suits_board)
        rounds *= MOST_BOARD_ROUNDS / MOST_ROUNDS;
    for (author->round = 0; author->round < rounds; author->round++) {
        int most = !scenario->suits_board ? MOST_PER_ROUND : dice_one_in(dice, 4) ? 3 : 1;
        for (int left = 1 + dice_below(dice, most); left > 0; left--) {
            size_t feature = 0;
            for (int lot = dice_below(dice, total); lot >= weights[feature]; feature++)
                lot -= weights[feature];
            features[feature].add(author, dice_below(dice, scenario->group_count));
        }
        for (int group = 0; group < scenario->group_count; group++) {
            if (author->round == rounds - 1 || dice_one_in(dice, 3))
                finish_join(author, group);
        }
    }
}

/* ---- Each rank's steps ---- */

static bool is_message(const struct call *call) {
    return call->terms.kind == SEND || call->terms.kind == RECEIVE;
}

/* Whether the order of two calls of one rank decides what they match. */
static bool are_ordered(const struct call *a, const struct call *b) {
    if (a->operation->group != b->operation->group || is_message(a) != is_message(b))
        return false;
    return a->terms.kind == JOIN || b->terms.kind == JOIN ||
           (a->operation->name == b->operation->name && a->operation->tag == b->operation->tag);
}

static bool comes_before(const struct step *a, const struct step *b) {
    if (a->round != b->round)
        return a->round < b->round;
    return a->waits != b->waits ? b->waits : a->order < b->order;
}

static void insert_step(struct node *node, struct step step) {
    int place = node->step_count++;
    for (; place > 0 && comes_before(&step, &node->steps[place - 1]); place--)
        node->steps[place] = node->steps[place - 1];
    node->steps[place] = step;
}

static void add_steps(struct scenario *scenario, struct call *call, int64_t disorder) {
    struct node *node = &scenario->nodes[group_of(scenario, call->operation)->ranks[call->member]];
    struct step step = {call, false, call->round, dice_between(&scenario->dice, 0, disorder)};
    for (int i = 0; i < node->step_count; i++) {
        const struct step *earlier = &node->steps[i];
        if (!earlier->waits && earlier->round == step.round && are_ordered(earlier->call, call))
            step.order = bpsr_max(step.order, earlier->order);
    }
    insert_step(node, step);
    step.waits = true;
    step.round = call->operation->round;
    step.order = dice_between(&scenario->dice, 0, disorder);
    if (call->terms.kind != JOIN && dice_one_in(&scenario->dice, scenario->suits_board ? 40 : 4))
        step.round++;
    insert_step(node, step);
}

static void make_steps(struct scenario *scenario) {
    int64_t disorder = dice_one_in(&scenario->dice, 4) ? 0 : 1000;
    for (int rank = 0; rank < scenario->size; rank++)
        scenario->nodes[rank].steps = sim_allocate((size_t)scenario->operation_count * 2 *
                                                   MOST_SENDERS * sizeof(struct step));
    /* A join is listed where its first member joins, but is each member's last call before. */
    for (int joins = 0; joins < 2; joins++) {
        for (int i = 0; i < scenario->operation_count; i++) {
            struct operation *operation = &scenario->operations[i];
            for (int call = 0; call < operation->call_count; call++) {
                if ((operation->calls[call].terms.kind == JOIN) == joins)
                    add_steps(scenario, &operation->calls[call], disorder);
            }
        }
    }
}

void program_make(struct scenario *scenario) {
    struct dice *dice = &scenario->dice;
    struct author author = {.scenario = scenario, .dice = dice};
    /* Only large tensors have partitions of many pieces, but they take most of the time. */
    bool is_heavy = dice_one_in(dice, scenario->suits_board ? 6 : 20);
    author.most_bytes = is_heavy ? 1536 * BPSR_KIB : 192 * BPSR_KIB;
    if (scenario->partition_bytes > 0)
        author.most_bytes =
            bpsr_min(author.most_bytes, MOST_PARTITIONS * scenario->partition_bytes);
    author.usual_least_bytes = author.most_bytes / (is_heavy ? 6 : 96);
    author.mismatch_odds = !dice_one_in(dice, 3) ? 0 : scenario->suits_board ? 10 : 4;
    author.most_priority = dice_below(dice, 4);
    scenario->leaver = dice_one_in(dice, scenario->suits_board ? 3 : 6) && !scenario->is_gentle
                           ? dice_below(dice, scenario->size)
                           : NONE;
    make_groups(scenario);
    make_operations(&author);
    make_steps(scenario);
    if (scenario->leaver != NONE) {
        struct node *leaver = &scenario->nodes[scenario->leaver];
        leaver->last_step = dice_below(dice, leaver->step_count);
        leaver->leaves_gently = dice_one_in(dice, 2);
    }
}
