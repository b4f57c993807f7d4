#include "worker/gpu/clique.h"

#include "cuda/trainer.h"
#include "worker/gpu/staging.h"

/* In a card: the rank has had no tensor on a GPU yet, so it doesn't know its own. */
#define NO_GPU_YET (-1)

static struct bpsr_cliques *cliques_of(const struct bpsr_passage *passage) {
    return &bpsr_staging_of(passage->op)->cliques;
}

/* ---- Members ---- */

static uint32_t member_count(const struct bpsr_passage *passage) {
    return passage->partner != BPSR_NO_NODE ? 2 : bpsr_op_locale(passage->op)->local.part_count;
}

static uint32_t member_at(const struct bpsr_passage *passage, uint32_t place) {
    const struct bpsr_context *context = passage->op->context;
    if (passage->partner == BPSR_NO_NODE)
        return context->local_ranks.ranks[bpsr_op_locale(passage->op)->local_indices[place]];
    return (place == 0) == (context->roster.node < passage->partner) ? context->roster.node
                                                                     : passage->partner;
}

int32_t bpsr_clique_place_of(const struct bpsr_clique *clique, uint32_t rank) {
    for (uint32_t place = 0; place < clique->size; place++) {
        if (clique->ranks[place] == rank)
            return (int32_t)place;
    }
    return -1;
}

/* A communicator costs GPU memory, so a message takes any that has both its ranks. */
static bool serves(const struct bpsr_clique *clique, const struct bpsr_passage *passage) {
    if (passage->partner != BPSR_NO_NODE && clique->communicator != NULL)
        return bpsr_clique_place_of(clique, passage->partner) >= 0;
    bool is_same = clique->size == member_count(passage);
    for (uint32_t place = 0; is_same && place < clique->size; place++)
        is_same = clique->ranks[place] == member_at(passage, place);
    return is_same;
}

/* NULL without the memory. */
static struct bpsr_clique *new_clique(const struct bpsr_passage *passage) {
    uint32_t size = member_count(passage);
    struct bpsr_clique *clique = calloc(1, sizeof *clique + size * sizeof *clique->ranks);
    if (clique == NULL)
        return NULL;
    clique->size = size;
    for (uint32_t place = 0; place < size; place++)
        clique->ranks[place] = member_at(passage, place);
    clique->own_place = (uint32_t)bpsr_clique_place_of(clique, passage->op->context->roster.node);
    return clique;
}

/* ---- Meetings ---- */

static struct bpsr_transfer among_members(const struct bpsr_passage *passage,
                                          enum bpsr_meeting meeting, uint32_t place) {
    struct bpsr_id id = bpsr_id_with_text(passage->op->id, "clique");
    return (struct bpsr_transfer){.route = BPSR_ROUTE_MACHINE_ORDER,
                                  .id = bpsr_id_with_number(id, (uint64_t)place << 8 | meeting),
                                  .partner = passage->partner};
}

void bpsr_clique_meet(struct bpsr_passage *passage, enum bpsr_meeting meeting,
                      void (*done)(struct bpsr_errand *errand)) {
    bpsr_errand_prepare(&passage->errand, passage->op, done);
    bpsr_errand_add(&passage->errand, among_members(passage, meeting, 0));
    bpsr_errand_start(&passage->errand);
}

/* Gives every member of the forming clique what the one at place has at memory. */
static void share(struct bpsr_passage *passage, enum bpsr_meeting meeting, uint32_t place,
                  void *memory, size_t bytes) {
    struct bpsr_transfer transfer = among_members(passage, meeting, place);
    transfer.bytes = bytes;
    if (place == cliques_of(passage)->forming->own_place)
        transfer.in = memory;
    else
        transfer.out = memory;
    bpsr_errand_add(&passage->errand, transfer);
}

static void decide_in_order(struct bpsr_cliques *cliques);

/* ---- Forming, on behalf of the first undecided passage ---- */

static void begin(struct bpsr_passage *passage, const struct bpsr_clique *clique) {
    bpsr_list_remove(&passage->in_cliques);
    bpsr_passage_begin(passage, clique != NULL && clique->communicator != NULL ? clique : NULL);
}

/* Unless it is final, the next operation of these ranks tries again. */
static void conclude(struct bpsr_passage *passage, bool is_final) {
    struct bpsr_cliques *cliques = cliques_of(passage);
    struct bpsr_clique **end = &cliques->known;
    while (*end != NULL)
        end = &(*end)->next;
    if (is_final)
        *end = cliques->forming;
    else
        free(cliques->forming);
    free(cliques->cards);
    cliques->forming = NULL;
    cliques->cards = NULL;
    begin(passage, *end);
    decide_in_order(cliques);
}

/* Each gives the passage whose errand or work has come back, or NULL if that failed. */
static struct bpsr_passage *after_errand(struct bpsr_errand *errand) {
    struct bpsr_passage *passage = BPSR_CONTAINER(errand, struct bpsr_passage, errand);
    if (bpsr_passage_errand_went_well(passage, errand))
        return passage;
    conclude(passage, true);
    return NULL;
}

static struct bpsr_passage *after_work(struct bpsr_mail *mail) {
    struct bpsr_passage *passage = BPSR_CONTAINER(mail, struct bpsr_passage, work.mail);
    if (bpsr_passage_work_went_well(passage, passage->work.fault))
        return passage;
    conclude(passage, true);
    return NULL;
}

static void start_work(struct bpsr_passage *passage, struct bpsr_gpu_work work,
                       void (*done)(struct bpsr_mail *mail)) {
    passage->work = work;
    bpsr_gpu_start(bpsr_staging_of(passage->op)->gpu, &passage->work, done);
}

static void connected(struct bpsr_mail *mail) {
    struct bpsr_passage *passage = after_work(mail);
    if (passage == NULL)
        return;
    struct bpsr_cliques *cliques = cliques_of(passage);
    const struct bpsr_context *context = passage->op->context;
    if (cliques->forming->own_place == 0)
        bpsr_log(&context->log, BPSR_LOG_INFO, "NCCL %d connects %u of this machine's %u GPUs",
                 cliques->cards[0].nccl_version, cliques->forming->size,
                 context->local_ranks.count);
    cliques->forming->communicator = passage->work.communicator;
    cliques->scratch = passage->work.memory;
    conclude(passage, true);
}

static void turn_to_connect_came(struct bpsr_errand *errand) {
    struct bpsr_passage *passage = after_errand(errand);
    if (passage == NULL)
        return;
    struct bpsr_cliques *cliques = cliques_of(passage);
    const struct bpsr_context *context = passage->op->context;
    bool needs_scratch = cliques->scratch == NULL && !context->locale->is_whole;
    start_work(passage,
               (struct bpsr_gpu_work){.kind = BPSR_GPU_CONNECT,
                                      .memory = &cliques->invitation,
                                      .bytes = needs_scratch ? bpsr_pinned_bytes(context) : 0,
                                      .place = cliques->forming->own_place,
                                      .size = cliques->forming->size},
               connected);
}

/* Connecting waits for the other members, as a kernel does, so it needs a turn too. */
static void invitation_came(struct bpsr_errand *errand) {
    struct bpsr_passage *passage = after_errand(errand);
    if (passage != NULL)
        bpsr_clique_meet(passage, BPSR_MEET_TO_CONNECT, turn_to_connect_came);
}

static void share_invitation(struct bpsr_passage *passage) {
    struct bpsr_gpu_invitation *invitation = &cliques_of(passage)->invitation;
    bpsr_errand_prepare(&passage->errand, passage->op, invitation_came);
    share(passage, BPSR_MEET_FOR_INVITATION, 0, invitation, sizeof *invitation);
    bpsr_errand_start(&passage->errand);
}

static void invitation_made(struct bpsr_mail *mail) {
    struct bpsr_passage *passage = after_work(mail);
    if (passage != NULL)
        share_invitation(passage);
}

static bool any_chose(const struct bpsr_cliques *cliques, int choice) {
    for (uint32_t place = 0; place < cliques->forming->size; place++) {
        if (cliques->cards[place].choice == choice)
            return true;
    }
    return false;
}

/* Fills why, and gives its status, if NCCL can't serve. */
static int find_obstacle(const struct bpsr_cliques *cliques, struct bpsr_fault *why) {
    const struct bpsr_gpu_card *cards = cliques->cards;
    const uint32_t *ranks = cliques->forming->ranks;
    bool is_forced = any_chose(cliques, 1);
    for (uint32_t place = 0; place < cliques->forming->size; place++) {
        if (cards[place].choice == 0)
            return bpsr_fail(why, BPSR_ERR_CONFIG, "rank %u has BPSR_NCCL=0", ranks[place]);
        if (cards[place].nccl_version == 0)
            return bpsr_fail(why, BPSR_ERR_CONFIG,
                             "rank %u can't load libnccl.so.2, 2.18.1 or later, or was built "
                             "without nccl.h (BPSR_LOG_LEVEL=info says which)",
                             ranks[place]);
        if (cards[place].nccl_version != cards[0].nccl_version)
            return bpsr_fail(why, BPSR_ERR_CONFIG, "rank %u has NCCL %d, but rank %u has %d",
                             ranks[0], cards[0].nccl_version, ranks[place],
                             cards[place].nccl_version);
        if (!is_forced && cards[place].trainer_uses_nccl)
            return bpsr_fail(why, BPSR_ERR_CONFIG, "rank %u's trainer uses NCCL itself",
                             ranks[place]);
        for (uint32_t other = 0; !is_forced && other < place; other++) {
            if (strncmp(cards[place].bus_id, cards[other].bus_id, sizeof cards->bus_id) == 0 &&
                bpsr_id_equal(cards[place].host, cards[other].host))
                return bpsr_fail(why, BPSR_ERR_CONFIG, "ranks %u and %u share a GPU", ranks[other],
                                 ranks[place]);
        }
    }
    return 0;
}

static void decline(struct bpsr_passage *passage, struct bpsr_fault *why) {
    const struct bpsr_context *context = passage->op->context;
    struct bpsr_cliques *cliques = cliques_of(passage);
    cliques->has_given_way |= bpsr_trainer_uses_nccl();
    if (any_chose(cliques, 1)) {
        bpsr_fault_reword(why, "BPSR_NCCL is 1, but %s; mend that, or unset BPSR_NCCL", why->text);
        bpsr_op_fail(passage->op, why);
        bpsr_member_report(context->member, BPSR_NO_NODE, why);
    } else if (cliques->forming->own_place == 0) {
        bool is_news = cliques->known == NULL && !any_chose(cliques, 0);
        bpsr_log(&context->log, is_news ? BPSR_LOG_NOTICE : BPSR_LOG_INFO,
                 "CUDA tensors go through shared memory and not NCCL, since %s", why->text);
    }
    conclude(passage, true);
}

static void cards_came(struct bpsr_errand *errand) {
    struct bpsr_passage *passage = after_errand(errand);
    if (passage == NULL)
        return;
    struct bpsr_cliques *cliques = cliques_of(passage);
    for (uint32_t place = 0; place < cliques->forming->size; place++) {
        if (cliques->cards[place].nccl_version == NO_GPU_YET) {
            conclude(passage, false);
            return;
        }
    }
    struct bpsr_fault why;
    if (find_obstacle(cliques, &why) != 0)
        decline(passage, &why);
    else if (cliques->forming->own_place == 0)
        start_work(passage,
                   (struct bpsr_gpu_work){.kind = BPSR_GPU_INVITE, .memory = &cliques->invitation},
                   invitation_made);
    else
        share_invitation(passage);
}

static void share_cards(struct bpsr_passage *passage) {
    struct bpsr_cliques *cliques = cliques_of(passage);
    bpsr_errand_prepare(&passage->errand, passage->op, cards_came);
    for (uint32_t place = 0; place < cliques->forming->size; place++)
        share(passage, BPSR_MEET_FOR_CARDS, place, &cliques->cards[place], sizeof *cliques->cards);
    bpsr_errand_start(&passage->errand);
}

static void card_made(struct bpsr_mail *mail) {
    struct bpsr_passage *passage = after_work(mail);
    if (passage != NULL)
        share_cards(passage);
}

static void form(struct bpsr_passage *passage) {
    struct bpsr_cliques *cliques = cliques_of(passage);
    passage->needs_nccl = true;
    cliques->forming = new_clique(passage);
    cliques->cards = calloc(member_count(passage), sizeof *cliques->cards);
    if (cliques->forming == NULL || cliques->cards == NULL) {
        bpsr_op_fail_for_memory(passage->op);
        conclude(passage, false);
        return;
    }
    struct bpsr_gpu_card *own = &cliques->cards[cliques->forming->own_place];
    own->nccl_version = NO_GPU_YET;
    if (bpsr_staging_of(passage->op)->gpu != NULL)
        start_work(passage, (struct bpsr_gpu_work){.kind = BPSR_GPU_INTRODUCE, .memory = own},
                   card_made);
    else
        share_cards(passage);
}

/* ---- Deciding ---- */

static void decide_in_order(struct bpsr_cliques *cliques) {
    while (cliques->forming == NULL && !bpsr_list_empty(&cliques->undecided)) {
        struct bpsr_passage *passage =
            BPSR_CONTAINER(cliques->undecided.next, struct bpsr_passage, in_cliques);
        const struct bpsr_clique *clique = cliques->known;
        while (clique != NULL && !serves(clique, passage))
            clique = clique->next;
        if (clique == NULL)
            form(passage);
        else
            begin(passage, clique);
    }
}

static void roll_called(struct bpsr_errand *errand) {
    struct bpsr_passage *passage = BPSR_CONTAINER(errand, struct bpsr_passage, errand);
    struct bpsr_cliques *cliques = cliques_of(passage);
    if (errand->status != 0) {
        bpsr_passage_begin(passage, NULL);
        return;
    }
    bpsr_list_append(&cliques->undecided, &passage->in_cliques);
    decide_in_order(cliques);
}

static void votes_came(struct bpsr_errand *errand) {
    struct bpsr_passage *passage = BPSR_CONTAINER(errand, struct bpsr_passage, errand);
    if (errand->status != 0 || passage->veto)
        bpsr_passage_begin(passage, NULL);
    else
        bpsr_clique_meet(passage, BPSR_MEET_TO_CALL_ROLL, roll_called);
}

static void vote(struct bpsr_passage *passage) {
    const struct bpsr_context *context = passage->op->context;
    struct bpsr_cliques *cliques = cliques_of(passage);
    bool gives_way = context->settings.nccl != 0 && context->settings.nccl != 1;
    passage->has_reserved = gives_way && bpsr_nccl_reserve();
    passage->veto = gives_way && !passage->has_reserved;
    if (passage->veto && !cliques->has_given_way) {
        cliques->has_given_way = true;
        bpsr_log(&context->log,
                 context->local_ranks.own_index == 0 ? BPSR_LOG_NOTICE : BPSR_LOG_INFO,
                 "CUDA tensors now go through shared memory and not NCCL, since rank %u's trainer "
                 "uses NCCL itself",
                 context->roster.node);
    }
    struct bpsr_transfer transfer = among_members(passage, BPSR_MEET_TO_VOTE, 0);
    transfer.is_vote = true;
    transfer.in = transfer.out = &passage->veto;
    transfer.bytes = sizeof passage->veto;
    bpsr_errand_prepare(&passage->errand, passage->op, votes_came);
    bpsr_errand_add(&passage->errand, transfer);
    bpsr_errand_start(&passage->errand);
}

static bool suits_nccl(const struct bpsr_passage *passage) {
    const struct bpsr_op *op = passage->op;
    const struct bpsr_context *context = op->context;
    const struct bpsr_locale *locale = bpsr_op_locale(op);
    if (!context->sums_locally ||
        !bpsr_nccl_can_combine(op->description.rule, op->description.type))
        return false;
    if (passage->partner != BPSR_NO_NODE)
        return bpsr_local_index_of(&context->local_ranks, passage->partner) >= 0;
    /* Codes are made in host memory, and a machine has no sum of blocks that go in pairs. */
    return locale->local.part_count > 1 && locale->merges &&
           (locale->is_whole ? op->anchor.record_count == 0 : !bpsr_op_pairs_blocks(op));
}

void bpsr_clique_decide(struct bpsr_passage *passage) {
    if (suits_nccl(passage))
        vote(passage);
    else
        bpsr_passage_begin(passage, NULL);
}

void bpsr_cliques_init(struct bpsr_cliques *cliques) {
    bpsr_list_init(&cliques->undecided);
}

void bpsr_cliques_destroy(struct bpsr_cliques *cliques) {
    for (struct bpsr_clique *clique; (clique = cliques->known) != NULL; free(clique))
        cliques->known = clique->next;
}
