/* An observer's side: asks a scheduler how a job is doing. Not on a reactor. */
#ifndef BPSR_OBSERVER_SURVEY_H
#define BPSR_OBSERVER_SURVEY_H

#include "net/locator.h"
#include "net/report.h"

/* An unfinished operation, from what its home and its callers say. */
struct bpsr_awaited {
    struct bpsr_reported_wait wait; /* Without late ranks if all have called, as far as is known. */
    const char *label;              /* "an operation" if no caller named it. */
};

enum {
    BPSR_MOST_AWAITED = 16
};

struct bpsr_survey {
    struct bpsr_overview overview;
    struct bpsr_report
        *reports; /* As the nodes are listed. One that didn't answer has no reactors. */
    uint32_t rank_count;
    uint32_t awaited_count;
    struct bpsr_awaited awaited[BPSR_MOST_AWAITED]; /* The oldest first. */
    bool lacked_token;                              /* It failed for want of one. */
};

/* Blocks while core does the asking, and gives nodes a second to answer. Destroy it either way.
 * BPSR_ERR_TIMEOUT and BPSR_ERR_RESOURCE mean that the job may well be alive. */
int bpsr_survey_take(struct bpsr_survey *survey, struct bpsr_core *core,
                     const struct bpsr_locator *job, struct bpsr_question question,
                     struct bpsr_fault *fault);
void bpsr_survey_destroy(struct bpsr_survey *survey);

static inline bool bpsr_survey_heard(const struct bpsr_survey *survey, uint32_t node) {
    return survey->reports[node].reactors > 0;
}

/* A rank's, or a bpsr-server's among those. */
static inline uint32_t bpsr_survey_number(const struct bpsr_survey *survey, uint32_t node) {
    uint32_t number = survey->overview.nodes[node].number;
    return node < survey->rank_count ? number : number - survey->rank_count;
}

#endif
