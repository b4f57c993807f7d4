/* bpsr-doctor: checks a machine and, run as a job, its links. See bpsr-doctor(1). */
#include <errno.h>

#include "base/parse.h"
#include "base/program.h"
#include "cipher.h"
#include "diagnosis.h"
#include "environment.h"
#include "libraries.h"
#include "machine.h"
#include "report.h"
#include "tour.h"

struct options {
    bool json, machine_only, strict;
    int64_t duration_ns;
};

static const struct bpsr_flag flags[] = {
    {"machine", 'm', NULL, NULL, "check this machine, and join no job"},
    {"time", 'T', "TIME", NULL, "how long to measure each rate (default 0.5 seconds)"},
    {"json", 'j', NULL, NULL, "print one JSON object"},
    {"strict", 's', NULL, NULL, "exit with 1 for a warning too"},
    {"scheduler", 'S', "HOST[:PORT]", "DMLC_PS_ROOT_URI", NULL},
    BPSR_DAEMON_FLAGS,
    {0},
};

static int on_flag(void *context, const struct bpsr_flag *flag, const char *value,
                   struct bpsr_fault *fault) {
    struct options *options = context;
    options->machine_only |= flag->letter == 'm';
    options->json |= flag->letter == 'j';
    options->strict |= flag->letter == 's';
    if (flag->letter == 'T' && !(bpsr_parse_duration(value, &options->duration_ns) &&
                                 options->duration_ns >= 10 * BPSR_MILLISECOND &&
                                 options->duration_ns <= 60 * BPSR_SECOND))
        return bpsr_fail(
            fault, BPSR_ERR_CONFIG,
            "--time is \"%.80s\", but it must be 0.01 to 60 seconds, such as 2 or 200ms", value);
    return 0;
}

static void parse(struct options *options, struct bpsr_settings *settings,
                  struct findings *findings, int argc, char **argv) {
    const struct bpsr_program program = {
        "bpsr-doctor",
        "[FLAG]...",
        "Checks this machine and its variables. Started as the ranks of a job, in place of the\n"
        "trainer, it also measures every link, names the nodes that are slow or blocked, and\n"
        "predicts what more servers would gain.",
        flags,
        on_flag,
        options,
        BPSR_READ_BY_WORKER};
    /* --print-config must refuse a bad variable, and not show a default in its place. */
    bool prints_config = false;
    for (int i = 1; i < argc; i++)
        prints_config |= strncmp(argv[i], "--pr", 4) == 0;
    if (!prints_config)
        environment_drop_refused(findings);
    int operand = bpsr_program_start(&program, argc, argv, settings);
    if (operand < argc)
        bpsr_program_refuse(&program, "it takes no operand, but got \"%s\"", argv[operand]);
}

/* Returns the exit status. */
static int report(const struct options *options, const struct findings *findings,
                  const struct network *network) {
    struct forecast forecast = forecast_make(network);
    bool is_written = true;
    if (options->json)
        is_written = report_json(findings, network, &forecast);
    else
        report_text(findings, network, &forecast);
    if (!is_written || fflush(stdout) != 0 || ferror(stdout)) {
        fprintf(stderr, "bpsr-doctor: can't write the report: %s\n", bpsr_errno_text(errno));
        return BPSR_EXIT_FAILED;
    }
    bool ill = findings_count(findings, LEVEL_PROBLEM) > 0 ||
               (options->strict && findings_count(findings, LEVEL_WARNING) > 0);
    return ill ? BPSR_EXIT_FAILED : EXIT_SUCCESS;
}

/* Rank 0 reports. A job that has failed can't bring it the news, so each machine then tells its
 * own, as does a relay that was blocked. They do so before leaving, since a launcher may end all
 * ranks when the first exits. */
static int examine_job(const struct options *options, struct findings *findings,
                       const struct bpsr_identity *identity) {
    struct tour tour = {.findings = findings, .duration_ns = options->duration_ns};
    bool failed = tour_run(&tour) != 0;
    int status = BPSR_EXIT_FAILED;
    bool has_news =
        identity->application.local_rank <= 0 || network_has_blocked_link(&tour.network);
    if (failed ? has_news : tour.network.is_whole) {
        if (failed)
            findings_add(findings, LEVEL_PROBLEM, "job", "%s", bpsr_error());
        diagnose(&tour.network, findings);
        status = report(options, findings, &tour.network);
    } else if (failed) {
        fprintf(stderr, "bpsr-doctor: %s\n", bpsr_error());
    }
    return tour_end(&tour, status);
}

int main(int argc, char **argv) {
    struct options options = {.duration_ns = 500 * BPSR_MILLISECOND};
    struct findings findings = {0};
    struct bpsr_settings settings;
    struct bpsr_identity identity;
    parse(&options, &settings, &findings, argc, argv);
    bool may_join = environment_check(&findings, &settings, &identity);
    machine_check(&findings, &settings);
    cipher_check(&findings, &settings);
    libraries_check(&findings, &settings);
    int status = may_join && !options.machine_only && !environment_is_alone(&identity)
                     ? examine_job(&options, &findings, &identity)
                     : report(&options, &findings, &(struct network){0});
    free(findings.all);
    return status;
}
