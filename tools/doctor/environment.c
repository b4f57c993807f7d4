#include "environment.h"

#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/token.h"
#include "base/variables.h"
#include "server/server.h"

static const char check[] = "settings";

void environment_drop_refused(struct findings *findings) {
    struct bpsr_settings settings;
    struct bpsr_fault fault;
    while (bpsr_settings_load(&settings, (const char *const *)environ, NULL, &fault) != 0 &&
           settings.refused != NULL && getenv(settings.refused) != NULL) {
        finding_remedy(findings_add(findings, LEVEL_PROBLEM, check, "%s", fault.text),
                       "correct or unset %s; see bpsr-env(7)", settings.refused);
        unsetenv(settings.refused);
    }
}

static bool looks_like_ours(const char *name) {
    return strncmp(name, "BPSR_", 5) == 0 || strncmp(name, "BYTEPS_", 7) == 0 ||
           strncmp(name, "DMLC_", 5) == 0;
}

static void check_name(struct findings *findings, const char *name, int length) {
    const struct bpsr_variable *variable = bpsr_variable_find(name, (size_t)length);
    if (variable != NULL && variable->kind == BPSR_VARIABLE_NO_EFFECT)
        finding_remedy(
            findings_add(findings, LEVEL_NOTE, check, "%.*s has no effect in bpsr", length, name),
            "it can be unset");
    if (variable != NULL || !looks_like_ours(name))
        return;
    const char *nearest = bpsr_settings_nearest(name, (size_t)length);
    struct finding *finding =
        findings_add(findings, nearest != NULL ? LEVEL_WARNING : LEVEL_NOTE, check,
                     "%.*s is not a bpsr variable, and is ignored", length, name);
    if (nearest != NULL)
        finding_remedy(finding, "did you mean %s?", nearest);
    else
        finding_remedy(finding, "bpsr-env(7) lists those that are");
}

/* 0 if a trainer could make the folder and write in it, or else an errno value. */
static int probe_folder(const char *path) {
    char nearest[BPSR_PATH_BYTES + 8];
    snprintf(nearest, sizeof nearest, "%s%s/.", path[0] == '/' ? "" : "./", path);
    while (access(nearest, W_OK | X_OK) != 0) {
        char *slash = strrchr(nearest, '/');
        if (errno != ENOENT || slash == NULL)
            return errno;
        slash[slash == nearest] = '\0';
    }
    return 0;
}

static void check_timeline(struct findings *findings, const struct bpsr_settings *settings) {
    int error = probe_folder(settings->trace_dir);
    if (error != 0)
        finding_remedy(findings_add(findings, LEVEL_PROBLEM, check,
                                    "the timeline can't be written to BYTEPS_TRACE_DIR \"%s\": %s",
                                    settings->trace_dir, bpsr_errno_text(error)),
                       "choose another folder");
    if (settings->trace_last < settings->trace_first)
        finding_remedy(findings_add(findings, LEVEL_PROBLEM, check,
                                    "BYTEPS_TRACE_END_STEP is below BYTEPS_TRACE_START_STEP"),
                       "raise it");
}

static void check_files(struct findings *findings, const struct bpsr_settings *settings) {
    struct stat file;
    if (settings->trace_on)
        check_timeline(findings, settings);
    if (stat(settings->token_file, &file) == 0 && (file.st_mode & S_IROTH))
        finding_remedy(findings_add(findings, LEVEL_WARNING, check,
                                    "every user may read the token in %s", settings->token_file),
                       "chmod 600 %s", settings->token_file);
    if (settings->counters_dir[0] != '\0' && access(settings->counters_dir, W_OK | X_OK) != 0)
        finding_remedy(findings_add(findings, LEVEL_WARNING, check,
                                    "counters can't be written to BPSR_COUNTERS_DIR \"%s\": %s",
                                    settings->counters_dir, bpsr_errno_text(errno)),
                       "make that folder, or unset the variable");
}

bool environment_is_alone(const struct bpsr_identity *identity) {
    const struct bpsr_application *application = &identity->application;
    return bpsr_endpoint_is_abstract(&identity->scheduler) &&
           (application->size != BPSR_UNSET ? application->size : application->local_size) == 1;
}

/* As a trainer would find it, but no file is made. */
static int try_default_token(char path[BPSR_PATH_BYTES], const struct bpsr_settings *settings,
                             struct bpsr_fault *fault) {
    char token[BPSR_TOKEN_BYTES];
    struct stat facts;
    struct bpsr_log log = bpsr_log_for(settings, "bpsr-doctor");
    bpsr_token_default_path(path, settings);
    int status = bpsr_token_read_default(token, path, false, &log, fault);
    if (status == 0 || path[0] == '\0' || lstat(path, &facts) == 0)
        return status;
    int error = probe_folder(path);
    return error == 0
               ? 0
               : bpsr_fail(fault, BPSR_ERR_CONFIG, "can't make the token file \"%.300s\": %s", path,
                           bpsr_errno_text(error));
}

static void describe_token(struct findings *findings, const struct bpsr_settings *settings,
                           const struct bpsr_identity *identity) {
    char path[BPSR_PATH_BYTES];
    struct bpsr_fault fault;
    const char *exception = identity->scheduler_is_embedded
                                ? "; torch.distributed's backend needs none, as it hands one out"
                                : "";
    if (settings->token[0] != '\0' || (!settings->open && settings->launch_token[0] != '\0'))
        return;
    if (settings->open)
        finding_remedy(findings_add(findings, LEVEL_WARNING, check,
                                    "BPSR_OPEN is set, so whoever reaches the job can join it"),
                       "unset it on every node");
    else if (try_default_token(path, settings, &fault) != 0)
        finding_remedy(findings_add(findings, LEVEL_PROBLEM, check, "%s", fault.text),
                       "mend that, or give every node the same BPSR_TOKEN_FILE%s", exception);
    else
        findings_add(findings, LEVEL_OK, check, "every machine must have the same token in %s%s",
                     path, exception);
}

static void describe_job(struct findings *findings, const struct bpsr_settings *settings,
                         const struct bpsr_identity *identity) {
    if (identity->warning != NULL)
        findings_add(findings, LEVEL_WARNING, check, "%s", identity->warning);
    if (!environment_is_alone(identity))
        findings_add(
            findings, LEVEL_OK, check, "the variables describe %s, with rank and size from %s",
            bpsr_job_label(&identity->application.name).text, identity->application.source);
    if (bpsr_endpoint_is_abstract(&identity->scheduler)) {
        findings_add(findings, LEVEL_OK, check, "a trainer here would %s",
                     environment_is_alone(identity) ? "be a job of one rank"
                                                    : "join a job on this machine alone");
        return;
    }
    findings_add(findings, LEVEL_OK, check, "a trainer here would join %s at %s",
                 identity->scheduler_is_embedded ? "rank 0's scheduler" : "the bpsr-sched",
                 bpsr_endpoint_text(&identity->scheduler).text);
    if (!bpsr_endpoint_is_loopback(&identity->scheduler))
        describe_token(findings, settings, identity);
}

bool environment_check(struct findings *findings, const struct bpsr_settings *settings,
                       struct bpsr_identity *identity) {
    struct bpsr_fault fault;
    /* A variable that was dropped would seem to be missing. */
    if (findings_count(findings, LEVEL_PROBLEM) == 0 &&
        bpsr_identity_find(identity, &(bpsr_config)BPSR_CONFIG_INIT, settings, &fault) != 0)
        findings_add(findings, LEVEL_PROBLEM, check, "%s", fault.text);
    if (bpsr_server_check_settings(settings, &fault) != 0)
        findings_add(findings, LEVEL_PROBLEM, check, "%s", fault.text);
    bool usable = findings_count(findings, LEVEL_PROBLEM) == 0;
    if (usable)
        describe_job(findings, settings, identity);
    for (char **entry = environ; *entry != NULL; entry++)
        check_name(findings, *entry, (int)strcspn(*entry, "="));
    check_files(findings, settings);
    return usable;
}
