/* Runs seeds, and stops at the first that breaks a promise. t/sim/run builds and starts it. */
#include "elastic.h"
#include "jobs.h"
#include "scale.h"

#include <getopt.h>
#include <inttypes.h>
#include <malloc.h>
#include <signal.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

#include "base/text.h"

enum {
    CPU_SECONDS_PER_SEED = 120,
    EXIT_USAGE = 2,
};

struct options {
    uint64_t first, last;
    int size, machines;
    bool verbose, twice, gentle, losses, board, elastic, jobs;
};

static char epitaph[128];

static void write_epitaph(int signal_number) {
    static const char spun[] = "hang: the seed has used up its processor time\n";
    if (signal_number == SIGPROF && write(STDERR_FILENO, spun, sizeof spun - 1) < 0)
        _exit(EXIT_FAILURE);
    ssize_t ignored = write(STDERR_FILENO, epitaph, strlen(epitaph));
    (void)ignored;
    _exit(EXIT_FAILURE);
}

static void report_hang(const struct scenario *scenario) {
    char stuck[2048] = "";
    for (int i = 0; i < scenario->node_count; i++) {
        const struct node *node = &scenario->nodes[i];
        if (!node->process->ended)
            bpsr_text_append(stuck, sizeof stuck, "\n  %s is %s%s%s", node->process->name,
                             node->doing, node->awaited != NULL ? ", and waits for " : "",
                             node->awaited != NULL ? call_label(node->awaited).text : "");
    }
    sim_fail("hang: no rank has moved for %g s%s", bpsr_seconds(PATIENCE_NS), stuck);
}

static uint64_t run_seed(uint64_t seed, const struct options *options, struct tally *tally) {
    struct scenario scenario = {.dice = {mix(seed, 0)},
                                .tally = tally,
                                .is_gentle = options->gentle,
                                .has_losses = options->losses,
                                .suits_board = options->board};
    struct sim_weather weather = weather_make(&scenario.dice);
    if (options->machines > 0)
        weather = (struct sim_weather){.scheduling_ns = BPSR_MICROSECOND,
                                       .latency_ns = 20 * BPSR_MICROSECOND,
                                       .hiccup_ns = 1,
                                       .bytes_per_microsecond = 10000,
                                       .buffer_bytes = BPSR_MIB};
    sim_begin(mix(seed, 1), &weather, options->verbose);
    if (options->machines > 0) {
        scale_run(options->machines, options->size);
        return sim_end();
    }
    if (options->elastic) {
        elastic_run(scenario.dice, &tally->elastic);
        return sim_end();
    }
    if (options->jobs) {
        jobs_run(scenario.dice, &tally->jobs);
        return sim_end();
    }
    layout_make(&scenario, options->size);
    program_make(&scenario);
    state_make(&scenario);
    faults_make(&scenario);
    layout_start(&scenario);
    for (int64_t seen = 0; !sim_run(sim_now_ns() + PATIENCE_NS); seen = scenario.milestones) {
        if (scenario.milestones == seen)
            report_hang(&scenario);
    }
    for (int i = 0; i < scenario.operation_count; i++) {
        const struct operation *operation = &scenario.operations[i];
        for (int call = 0; call < operation->call_count; call++) {
            if (operation->calls[call].finished)
                tensors_check_retired(&operation->calls[call]);
        }
    }
    tally->ranks += scenario.size;
    if (scenario.severe_faults == 0) {
        tally->lost_servers += scenario.lost_servers;
        tally->lost_schedulers += scenario.lost_schedulers;
    }
    ++*(scenario.severe_faults > 0 ? &tally->faulted_seeds : &tally->quiet_seeds);
    return sim_end();
}

static bool parse_number(const char *text, char **rest, uint64_t *number) {
    *number = strtoull(text, rest, 10);
    return text[0] >= '0' && text[0] <= '9' && *number < UINT64_MAX;
}

static bool parse_options(int argc, char **argv, struct options *options) {
    static const struct option known[] = {
        {"verbose", no_argument, NULL, 'v'},        {"twice", no_argument, NULL, 't'},
        {"gentle", no_argument, NULL, 'g'},         {"elastic", no_argument, NULL, 'e'},
        {"jobs", no_argument, NULL, 'j'},           {"ranks", required_argument, NULL, 'r'},
        {"machines", required_argument, NULL, 'm'}, {"losses", no_argument, NULL, 'l'},
        {"board", no_argument, NULL, 'b'},          {0}};
    char *rest;
    uint64_t size;
    for (int option; (option = getopt_long(argc, argv, "", known, NULL)) != -1;) {
        options->verbose |= option == 'v';
        options->twice |= option == 't';
        options->gentle |= option == 'g';
        options->losses |= option == 'l';
        options->board |= option == 'b';
        options->elastic |= option == 'e';
        options->jobs |= option == 'j';
        if (option != 'r' && option != 'm' && option != '?')
            continue;
        if (option == '?' || !parse_number(optarg, &rest, &size) || *rest != '\0' || size > 4096)
            return false;
        *(option == 'r' ? &options->size : &options->machines) = (int)size;
    }
    if (options->machines > 0 ? options->machines > bpsr_min(options->size, 512)
                              : options->size > 512)
        return false;
    if (options->elastic + options->jobs +
            (options->gentle || options->losses || options->board || options->size > 0) >
        1)
        return false;
    if (optind != argc - 1 || !parse_number(argv[optind], &rest, &options->first))
        return false;
    options->last = options->first;
    if (*rest == '-' && !parse_number(rest + 1, &rest, &options->last))
        return false;
    return *rest == '\0' && options->first <= options->last;
}

static void prepare_process(void) {
    /* The daemons report on the real environment. */
    clearenv();
    setvbuf(stdout, NULL, _IOLBF, 0);
    signal(SIGABRT, write_epitaph);
    signal(SIGPROF, write_epitaph);
#ifndef SIM_SANITIZED
    signal(SIGSEGV, write_epitaph);
    /* Seeds then reuse one another's pages. */
    mallopt(M_MMAP_THRESHOLD, 32 * BPSR_MIB);
    mallopt(M_TRIM_THRESHOLD, BPSR_GIB);
#endif
}

int main(int argc, char **argv) {
    struct options options = {0};
    if (!parse_options(argc, argv, &options)) {
        fprintf(
            stderr,
            "usage: %s [--verbose] [--twice] [--elastic | --jobs | [--gentle] [--losses | --board] "
            "[--ranks 1..512] | "
            "--machines 1..512 --ranks 1..4096] "
            "SEED[-LAST]\n",
            argv[0]);
        return EXIT_USAGE;
    }
    prepare_process();
    struct tally tally = {0}, ignored = {0};
    uint64_t all_traces = 0;
    for (uint64_t seed = options.first; seed <= options.last; seed++) {
        snprintf(epitaph, sizeof epitaph,
                 "seed %" PRIu64 " FAILED; replay: t/sim/run --verbose%s%s%s%.0d %" PRIu64 "\n",
                 seed,
                 options.elastic  ? " --elastic"
                 : options.jobs   ? " --jobs"
                 : options.gentle ? " --gentle"
                                  : "",
                 options.losses  ? " --losses"
                 : options.board ? " --board"
                                 : "",
                 options.size > 0 ? " --ranks " : "", options.size, seed);
        setitimer(ITIMER_PROF,
                  &(struct itimerval){.it_value.tv_sec = CPU_SECONDS_PER_SEED + options.machines},
                  NULL);
        uint64_t trace = run_seed(seed, &options, &tally);
        if (options.twice && run_seed(seed, &options, &ignored) != trace)
            sim_fail("the seed gave another trace the second time");
        all_traces = mix(all_traces, trace);
    }
    if (options.machines > 0)
        return 0;
    if (options.elastic) {
        elastic_print(&tally.elastic, all_traces);
        return 0;
    }
    if (options.jobs) {
        jobs_print(&tally.jobs, all_traces);
        return 0;
    }
    printf("%" PRIu64 " seeds passed (%" PRIu64 " with faults), %" PRIu64 " ranks; calls: %" PRIu64
           " exact, %" PRIu64 " mismatched, %" PRIu64 " failed, %" PRIu64 " on the board; %" PRIu64
           " exact states, %" PRIu64 " changes of servers; outlived %" PRIu64
           " servers and %" PRIu64 " schedulers; %" PRIu64 " resets; trace %016" PRIx64 "\n",
           tally.quiet_seeds + tally.faulted_seeds, tally.faulted_seeds, tally.ranks,
           tally.exact_calls, tally.mismatched_calls, tally.failed_calls, tally.board_calls,
           tally.exact_states, tally.changes_of_servers, tally.lost_servers, tally.lost_schedulers,
           tally.resets, all_traces);
    return 0;
}
