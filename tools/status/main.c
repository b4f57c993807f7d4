#include <stdlib.h>
#include <unistd.h>

#include "base/parse.h"
#include "base/program.h"
#include "base/token.h"
#include "view.h"

enum {
    MOST_JOBS = 64
};

struct options {
    bool watch, json;
    int64_t interval_ns, process;
    struct bpsr_name_part id;
};

static int on_flag(void *context, const struct bpsr_flag *flag, const char *value,
                   struct bpsr_fault *fault) {
    struct options *options = context;
    options->watch |= flag->letter == 'w';
    options->json |= flag->letter == 'j';
    if (flag->letter == 'i' && (!bpsr_parse_duration(value, &options->interval_ns) ||
                                options->interval_ns < 10 * BPSR_MILLISECOND))
        return bpsr_fail(
            fault, BPSR_ERR_CONFIG,
            "--interval is \"%.40s\", but it must be a time of at least 10ms, such as 2s", value);
    if (flag->letter == 'p' && (!bpsr_parse_integer(value, &options->process) ||
                                options->process < 1 || options->process > INT32_MAX))
        return bpsr_fail(fault, BPSR_ERR_CONFIG, "--pid is \"%.40s\", but it must be a process id",
                         value);
    return 0;
}

/* Returns how many, or a status. */
static int find_jobs(struct options *options, const struct bpsr_settings *settings,
                     struct bpsr_locator *jobs, struct bpsr_fault *fault) {
    /* The variable may be left from a job that is over, and shouldn't hide those that are found. */
    if (options->process == 0 &&
        (settings->root_host[0] != '\0' ||
         bpsr_settings_source(settings, "BPSR_JOB_ID") == BPSR_FROM_CALLER))
        options->id = bpsr_name_part(settings->job_id);
    if (options->process == 0 && settings->root_host[0] != '\0') {
        jobs->scheduler.port = (uint16_t)settings->root_port;
        bpsr_text_copy(jobs->scheduler.host, sizeof jobs->scheduler.host, settings->root_host);
        return bpsr_credentials_init(&jobs->credentials, settings, fault) == 0 ? 1 : fault->status;
    }
    size_t count = bpsr_locator_find((int)options->process, jobs, MOST_JOBS);
    for (size_t i = 0; i < count; i++) {
        if (jobs[i].credentials.token_file[0] == '\0')
            bpsr_token_default_path(jobs[i].credentials.token_file, settings);
    }
    if (count > 0)
        return (int)count;
    if (options->process != 0)
        return bpsr_fail(fault, BPSR_ERR_PEER,
                         "process %d is in no job, or is another user's; name a rank or a daemon",
                         (int)options->process);
    return bpsr_fail(
        fault, BPSR_ERR_PEER,
        "you have no job on this machine; for one elsewhere, give --scheduler HOST:PORT");
}

static const char *advice_for(const struct view *view, bool may_live) {
    if (may_live)
        return "it is busy, stopped or cut off";
    return view->before.reports != NULL
               ? "the job has probably ended"
               : "check that the job is running, and its address, token and BPSR_JOB_ID";
}

static int check_id(const struct view *view, struct bpsr_fault *fault) {
    const struct bpsr_overview *overview = &view->now.overview;
    if (!bpsr_name_part_is_set(&view->id) || overview->has_job || overview->other_count == 0)
        return 0;
    return bpsr_fail(fault, BPSR_ERR_CONFIG,
                     "the scheduler at %s serves \"%s\"%s, and has no job with the id \"%s\"",
                     bpsr_endpoint_text(&view->job.scheduler).text, overview->others[0].name.text,
                     overview->other_count > 1 ? " and others" : "", view->id.text);
}

/* A new token file would be no running job's. */
static int survey(struct view *view, struct bpsr_core *core, const struct bpsr_log *log,
                  struct bpsr_fault *fault) {
    struct bpsr_credentials *credentials = &view->job.credentials;
    struct bpsr_question question = {view->id.hash, credentials->host, view->process, 0};
    int status = bpsr_survey_take(&view->now, core, &view->job, question, fault);
    if (!view->now.lacked_token || !bpsr_credentials_may_load(credentials))
        return status;
    if (bpsr_credentials_load(credentials, false, log, fault) != 0)
        return fault->status;
    return bpsr_survey_take(&view->now, core, &view->job, question, fault);
}

/* Keeps the views of the jobs that answer, and with patience those that may later. */
static int survey_all(struct view *views, int count, bool is_patient, struct bpsr_core *core,
                      const struct bpsr_log *log) {
    int kept = 0;
    for (struct view *view = views; view < views + count; view++) {
        struct bpsr_fault fault;
        bpsr_survey_destroy(&view->before);
        view->before = view->now;
        int status = survey(view, core, log, &fault);
        if (status == 0)
            status = check_id(view, &fault);
        bool may_live = status == BPSR_ERR_TIMEOUT || status == BPSR_ERR_RESOURCE;
        if (status == BPSR_ERR_PEER && is_patient && view->before.reports != NULL)
            bpsr_log(log, BPSR_LOG_NOTICE, "the job at %s has ended",
                     bpsr_endpoint_text(&view->job.scheduler).text);
        else if (status != 0)
            bpsr_log(log, BPSR_LOG_ERROR, "%s; %s", fault.text, advice_for(view, may_live));
        if (status != 0)
            bpsr_survey_destroy(&view->now);
        if (status == 0 || (may_live && is_patient))
            memmove(&views[kept++], view, sizeof *view);
        else
            bpsr_survey_destroy(&view->before);
    }
    return kept;
}

/* False if there was nothing to print. */
static bool print_all(const struct view *views, int count, const struct options *options) {
    bool printed = false;
    for (const struct view *view = views; view < views + count; view++) {
        if (view->now.reports == NULL)
            continue;
        if (!options->json && (printed || options->watch))
            fputs(!printed && isatty(STDOUT_FILENO) ? "\033[H\033[2J" : "\n", stdout);
        (options->json ? view_print_json : view_print_table)(view);
        printed = true;
    }
    return printed;
}

/* False unless it showed a job. */
static bool show(const struct bpsr_locator *jobs, int count, const struct options *options,
                 struct bpsr_core *core, const struct bpsr_log *log) {
    static struct view views[MOST_JOBS];
    bool shown = false, written = true;
    for (int i = 0; i < count; i++) {
        views[i].job = jobs[i];
        views[i].id = options->id;
        views[i].process = (int32_t)options->process;
    }
    count = survey_all(views, count, options->watch, core, log);
    while (count > 0 && written && (options->watch || !shown)) {
        nanosleep(&(struct timespec){options->interval_ns / BPSR_SECOND,
                                     options->interval_ns % BPSR_SECOND},
                  NULL);
        count = survey_all(views, count, options->watch, core, log);
        shown |= print_all(views, count, options);
        written = fflush(stdout) == 0;
    }
    for (int i = 0; i < count; i++) {
        bpsr_survey_destroy(&views[i].before);
        bpsr_survey_destroy(&views[i].now);
    }
    return shown && written;
}

int main(int argc, char **argv) {
    static const struct bpsr_flag flags[] = {
        {"scheduler", 'S', "HOST[:PORT]", "DMLC_PS_ROOT_URI", "a bpsr-sched, for a job elsewhere"},
        {"token-file", 't', "FILE", "BPSR_TOKEN_FILE", "that job's secret"},
        {"job-id", 0, "NAME", "BPSR_JOB_ID", "the job to show, of a scheduler's several"},
        {"pid", 'p', "PID", NULL, "only the job that this process is in"},
        {"watch", 'w', NULL, NULL, "go on until the job ends"},
        {"interval", 'i', "TIME", NULL, "over which rates are taken (default: 1s)"},
        {"json", 'j', NULL, NULL, "a line of JSON for each job and interval"},
        {0},
    };
    struct options options = {.interval_ns = BPSR_SECOND};
    const struct bpsr_program program = {
        .name = "bpsr-status",
        .usage = "[FLAG]...",
        .summary = "Shows a running job: its nodes, their throughput and load, the operations "
                   "being\nwaited for, and who is late. By default, each of your jobs with a node "
                   "on this machine.",
        .flags = flags,
        .on_flag = on_flag,
        .context = &options,
        .readers = BPSR_READ_BY_STATUS,
    };
    struct bpsr_settings settings;
    int operand = bpsr_program_start(&program, argc, argv, &settings);
    if (operand < argc)
        bpsr_program_refuse(&program, "it takes no operand; name a job with --scheduler or --pid");
    struct bpsr_log log = bpsr_log_for(&settings, program.name);
    log.show_time = false;
    static struct bpsr_locator jobs[MOST_JOBS];
    struct bpsr_reactor reactor;
    struct bpsr_fault fault;
    int count = find_jobs(&options, &settings, jobs, &fault);
    if (count < 0 || bpsr_reactor_start(&reactor, 1, "", settings.io, &log, &fault) != 0) {
        bpsr_log(&log, BPSR_LOG_FATAL, "%s", fault.text);
        return fault.status == BPSR_ERR_CONFIG ? BPSR_EXIT_USAGE : BPSR_EXIT_FAILED;
    }
    bool shown = show(jobs, count, &options, &reactor.cores[0], &log);
    bpsr_reactor_stop(&reactor);
    bpsr_reactor_destroy(&reactor);
    return shown ? EXIT_SUCCESS : BPSR_EXIT_FAILED;
}
