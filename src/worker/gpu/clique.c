#include "worker/gpu/clique.h"

#include "worker/gpu/staging.h"

/* In a card: the rank has had no tensor on a GPU yet, so it doesn't know its own. */
#define NO_GPU_YET (-1)

enum domain {
    ROLL_CALL,
    CARD,
    INVITATION,
    CLOSING,
};

static struct bpsr_clique *clique_of(const struct bpsr_passage *passage) {
    return &bpsr_staging_of(passage->op)->clique;
}

static struct bpsr_transfer among_members(const struct bpsr_passage *passage, enum domain domain,
                                          uint32_t local_index) {
    struct bpsr_id id = bpsr_id_with_text(passage->op->id, "clique");
    return (struct bpsr_transfer){.route = BPSR_ROUTE_MACHINE_ORDER,
                                  .id =
                                      bpsr_id_with_number(id, (uint64_t)local_index << 8 | domain),
                                  .partner = passage->partner};
}

/* Gives every member what the rank of local_index has at memory. */
static void share(struct bpsr_passage *passage, enum domain domain, uint32_t local_index,
                  void *memory, size_t bytes) {
    struct bpsr_transfer transfer = among_members(passage, domain, local_index);
    transfer.bytes = bytes;
    if (local_index == passage->op->context->local_ranks.own_index)
        transfer.in = memory;
    else
        transfer.out = memory;
    bpsr_errand_add(&passage->errand, transfer);
}

void bpsr_clique_confirm(struct bpsr_passage *passage, void (*done)(struct bpsr_errand *errand)) {
    bpsr_errand_prepare(&passage->errand, passage->op, done);
    bpsr_errand_add(&passage->errand, among_members(passage, CLOSING, 0));
    bpsr_errand_start(&passage->errand);
}

static void decide_in_order(struct bpsr_clique *clique);

/* ---- Forming, on behalf of the first undecided passage ---- */

static void conclude(struct bpsr_passage *passage, int state) {
    struct bpsr_clique *clique = clique_of(passage);
    free(clique->cards);
    clique->cards = NULL;
    clique->state = state;
    bpsr_list_remove(&passage->in_clique);
    bpsr_passage_begin(passage, state == BPSR_CLIQUE_FORMED);
    decide_in_order(clique);
}

/* Each gives the passage whose errand or work has come back, or NULL if that failed. */
static struct bpsr_passage *after_errand(struct bpsr_errand *errand) {
    struct bpsr_passage *passage = BPSR_CONTAINER(errand, struct bpsr_passage, errand);
    if (bpsr_passage_errand_went_well(passage, errand))
        return passage;
    conclude(passage, BPSR_CLIQUE_DECLINED);
    return NULL;
}

static struct bpsr_passage *after_work(struct bpsr_mail *mail) {
    struct bpsr_passage *passage = BPSR_CONTAINER(mail, struct bpsr_passage, work.mail);
    if (bpsr_passage_work_went_well(passage, passage->work.fault))
        return passage;
    conclude(passage, BPSR_CLIQUE_DECLINED);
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
    const struct bpsr_context *context = passage->op->context;
    if (context->local_ranks.own_index == 0)
        bpsr_log(&context->log, BPSR_LOG_INFO, "NCCL %d connects this machine's %u GPUs",
                 clique_of(passage)->cards[0].nccl_version, context->local_ranks.count);
    clique_of(passage)->scratch = passage->work.memory;
    conclude(passage, BPSR_CLIQUE_FORMED);
}

static void invitation_came(struct bpsr_errand *errand) {
    struct bpsr_passage *passage = after_errand(errand);
    if (passage == NULL)
        return;
    const struct bpsr_context *context = passage->op->context;
    start_work(
        passage,
        (struct bpsr_gpu_work){.kind = BPSR_GPU_CONNECT,
                               .memory = &clique_of(passage)->invitation,
                               .bytes = context->locale->is_whole ? 0 : bpsr_pinned_bytes(context),
                               .local_index = context->local_ranks.own_index,
                               .local_size = context->local_ranks.count},
        connected);
}

static void share_invitation(struct bpsr_passage *passage) {
    struct bpsr_gpu_invitation *invitation = &clique_of(passage)->invitation;
    bpsr_errand_prepare(&passage->errand, passage->op, invitation_came);
    share(passage, INVITATION, 0, invitation, sizeof *invitation);
    bpsr_errand_start(&passage->errand);
}

static void invitation_made(struct bpsr_mail *mail) {
    struct bpsr_passage *passage = after_work(mail);
    if (passage != NULL)
        share_invitation(passage);
}

static bool any_chose(const struct bpsr_gpu_card *cards, uint32_t count, int choice) {
    for (uint32_t local_index = 0; local_index < count; local_index++) {
        if (cards[local_index].choice == choice)
            return true;
    }
    return false;
}

/* Fills why, and gives its status, if NCCL can't serve. */
static int find_obstacle(const struct bpsr_gpu_card *cards,
                         const struct bpsr_local_ranks *local_ranks, struct bpsr_fault *why) {
    bool is_forced = any_chose(cards, local_ranks->count, 1);
    for (uint32_t local_index = 0; local_index < local_ranks->count; local_index++) {
        uint32_t rank = local_ranks->ranks[local_index];
        if (cards[local_index].choice == 0)
            return bpsr_fail(why, BPSR_ERR_CONFIG, "rank %u has BPSR_NCCL=0", rank);
        if (cards[local_index].nccl_version == 0)
            return bpsr_fail(why, BPSR_ERR_CONFIG,
                             "rank %u can't load libnccl.so.2, 2.18.1 or later, or was built "
                             "without nccl.h (BPSR_LOG_LEVEL=info says which)",
                             rank);
        if (cards[local_index].nccl_version != cards[0].nccl_version)
            return bpsr_fail(why, BPSR_ERR_CONFIG, "rank %u has NCCL %d, but rank %u has %d",
                             local_ranks->ranks[0], cards[0].nccl_version, rank,
                             cards[local_index].nccl_version);
        for (uint32_t other = 0; !is_forced && other < local_index; other++) {
            if (strncmp(cards[local_index].bus_id, cards[other].bus_id, sizeof cards->bus_id) == 0)
                return bpsr_fail(why, BPSR_ERR_CONFIG, "ranks %u and %u share a GPU",
                                 local_ranks->ranks[other], rank);
        }
    }
    return 0;
}

static void decline(struct bpsr_passage *passage, struct bpsr_fault *why) {
    const struct bpsr_context *context = passage->op->context;
    const struct bpsr_gpu_card *cards = clique_of(passage)->cards;
    if (any_chose(cards, context->local_ranks.count, 1)) {
        bpsr_fault_reword(why, "BPSR_NCCL is 1, but %s; mend that, or unset BPSR_NCCL", why->text);
        bpsr_op_fail(passage->op, why);
        bpsr_member_report(context->member, BPSR_NO_NODE, why);
    } else if (context->local_ranks.own_index == 0) {
        bpsr_log(&context->log,
                 any_chose(cards, context->local_ranks.count, 0) ? BPSR_LOG_INFO : BPSR_LOG_NOTICE,
                 "this machine's CUDA tensors go through shared memory and not NCCL, since %s",
                 why->text);
    }
    conclude(passage, BPSR_CLIQUE_DECLINED);
}

static void cards_came(struct bpsr_errand *errand) {
    struct bpsr_passage *passage = after_errand(errand);
    if (passage == NULL)
        return;
    struct bpsr_clique *clique = clique_of(passage);
    const struct bpsr_local_ranks *local_ranks = &passage->op->context->local_ranks;
    for (uint32_t local_index = 0; local_index < local_ranks->count; local_index++) {
        if (clique->cards[local_index].nccl_version == NO_GPU_YET) {
            conclude(passage, BPSR_CLIQUE_UNTRIED);
            return;
        }
    }
    struct bpsr_fault why;
    if (find_obstacle(clique->cards, local_ranks, &why) != 0)
        decline(passage, &why);
    else if (local_ranks->own_index == 0)
        start_work(passage,
                   (struct bpsr_gpu_work){.kind = BPSR_GPU_INVITE, .memory = &clique->invitation},
                   invitation_made);
    else
        share_invitation(passage);
}

static void share_cards(struct bpsr_passage *passage) {
    struct bpsr_gpu_card *cards = clique_of(passage)->cards;
    bpsr_errand_prepare(&passage->errand, passage->op, cards_came);
    for (uint32_t local_index = 0; local_index < passage->op->context->local_ranks.count;
         local_index++)
        share(passage, CARD, local_index, &cards[local_index], sizeof *cards);
    bpsr_errand_start(&passage->errand);
}

static void card_made(struct bpsr_mail *mail) {
    struct bpsr_passage *passage = after_work(mail);
    if (passage != NULL)
        share_cards(passage);
}

static void form(struct bpsr_passage *passage) {
    const struct bpsr_context *context = passage->op->context;
    struct bpsr_clique *clique = clique_of(passage);
    clique->state = BPSR_CLIQUE_FORMING;
    passage->needs_nccl = true;
    if ((clique->cards = calloc(context->local_ranks.count, sizeof *clique->cards)) == NULL) {
        bpsr_op_fail_for_memory(passage->op);
        conclude(passage, BPSR_CLIQUE_DECLINED);
        return;
    }
    struct bpsr_gpu_card *own = &clique->cards[context->local_ranks.own_index];
    own->nccl_version = NO_GPU_YET;
    if (bpsr_staging_of(passage->op)->gpu != NULL)
        start_work(passage, (struct bpsr_gpu_work){.kind = BPSR_GPU_INTRODUCE, .memory = own},
                   card_made);
    else
        share_cards(passage);
}

/* ---- Deciding ---- */

static void decide_in_order(struct bpsr_clique *clique) {
    while (clique->state != BPSR_CLIQUE_FORMING && !bpsr_list_empty(&clique->undecided)) {
        struct bpsr_passage *passage =
            BPSR_CONTAINER(clique->undecided.next, struct bpsr_passage, in_clique);
        if (clique->state == BPSR_CLIQUE_UNTRIED && passage->is_everyones) {
            form(passage);
        } else {
            bpsr_list_remove(&passage->in_clique);
            bpsr_passage_begin(passage, clique->state == BPSR_CLIQUE_FORMED);
        }
    }
}

static void roll_called(struct bpsr_errand *errand) {
    struct bpsr_passage *passage = BPSR_CONTAINER(errand, struct bpsr_passage, errand);
    struct bpsr_clique *clique = clique_of(passage);
    if (errand->status != 0) {
        bpsr_passage_begin(passage, false);
        return;
    }
    bpsr_list_append(&clique->undecided, &passage->in_clique);
    decide_in_order(clique);
}

static bool is_in_pairs(const struct bpsr_op *op) {
    enum bpsr_collective collective = op->description.collective;
    return collective == BPSR_COLLECTIVE_MESSAGE || collective == BPSR_COLLECTIVE_GATHER ||
           collective == BPSR_COLLECTIVE_SCATTER || collective == BPSR_COLLECTIVE_ALL_TO_ALL;
}

void bpsr_clique_decide(struct bpsr_passage *passage) {
    struct bpsr_op *op = passage->op;
    const struct bpsr_context *context = op->context;
    const struct bpsr_locale *locale = bpsr_op_locale(op);
    uint32_t members = op->matching == BPSR_MATCH_COLLECTIVE ? locale->local.part_count : 2;
    passage->is_everyones = members == context->local_ranks.count;
    /* Among several machines a rank's own server keeps the order, and a pair could outlast it. */
    bool fits = is_in_pairs(op) ? context->locale->is_whole : passage->is_everyones;
    if (!fits || members < 2 || !context->sums_locally || !locale->merges ||
        !bpsr_nccl_can_combine(op->description.rule, op->description.type)) {
        bpsr_passage_begin(passage, false);
        return;
    }
    bpsr_errand_prepare(&passage->errand, op, roll_called);
    bpsr_errand_add(&passage->errand, among_members(passage, ROLL_CALL, 0));
    bpsr_errand_start(&passage->errand);
}

void bpsr_clique_init(struct bpsr_clique *clique) {
    bpsr_list_init(&clique->undecided);
}
