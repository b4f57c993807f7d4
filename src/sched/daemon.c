#include "sched/daemon.h"

#include <unistd.h>

#include "base/notify.h"
#include "base/program.h"
#include "net/team.h"
#include "observer/metrics.h"
#include "sched/sched.h"

struct daemon {
    struct bpsr_mail start;
    struct bpsr_endpoint endpoint;
    struct bpsr_application counts;
    struct bpsr_sched sched;
    struct bpsr_gate finished;
};

static void on_finished(struct bpsr_sched *sched) {
    bpsr_gate_open(&BPSR_CONTAINER(sched, struct daemon, sched)->finished);
}

static void start(struct bpsr_mail *mail) {
    struct daemon *daemon = BPSR_CONTAINER(mail, struct daemon, start);
    struct bpsr_sched *sched = &daemon->sched;
    bpsr_sched_start(
        sched, &daemon->endpoint, &daemon->counts,
        "end the program that has the port, or choose another (--port, DMLC_PS_ROOT_PORT)");
    if (sched->fault.status != 0)
        return;
    const char *file = sched->credentials->has_token ? sched->credentials->token_file : "";
    bpsr_log(sched->log, BPSR_LOG_NOTICE, "listening on %s%s%s",
             bpsr_endpoint_text(&daemon->endpoint).text,
             file[0] != '\0' ? ", for nodes that have the token in " : "", file);
}

int bpsr_sched_run(const struct bpsr_settings *settings) {
    struct bpsr_log log = bpsr_log_for(settings, "bpsr-sched");
    struct bpsr_endpoint endpoint = {.port = (uint16_t)settings->root_port};
    struct bpsr_credentials credentials;
    struct bpsr_reactor reactor;
    struct bpsr_fault fault;
    bpsr_settings_report(settings, (const char *const *)environ, &log);
    bpsr_text_copy(endpoint.host, sizeof endpoint.host, settings->root_host);
    if (bpsr_credentials_init(&credentials, settings, &fault) != 0 ||
        bpsr_credentials_guard(&credentials, &endpoint, &log, &fault) != 0 ||
        bpsr_reactor_start(&reactor, 1, "", settings->io, &log, &fault) != 0) {
        bpsr_log(&log, BPSR_LOG_FATAL, "%s", fault.text);
        return fault.status == BPSR_ERR_CONFIG ? BPSR_EXIT_USAGE : BPSR_EXIT_FAILED;
    }
    credentials.takes_teams = settings->persist;
    struct daemon daemon = {.endpoint = endpoint,
                            .sched = {.core = &reactor.cores[0],
                                      .settings = settings,
                                      .log = &log,
                                      .credentials = &credentials,
                                      .finished = on_finished,
                                      .persists = settings->persist,
                                      .min_size = (uint32_t)bpsr_max(settings->min_size, 0)}};
    bpsr_application_init(&daemon.counts, BPSR_ROLE_SCHEDULER, settings);
    struct bpsr_metrics *metrics;
    int status = bpsr_metrics_start(&metrics, settings, daemon.sched.core, &endpoint,
                                    &(struct bpsr_locator){daemon.endpoint, credentials},
                                    &daemon.sched.fault);
    if (status == 0) {
        int locator = bpsr_locator_publish(&daemon.endpoint, &credentials);
        bpsr_mail_post(daemon.sched.core, &daemon.start, start);
        bpsr_gate_wait(&daemon.finished, BPSR_NEVER);
        bpsr_locator_withdraw(locator);
        bpsr_metrics_stop(metrics);
    }
    bpsr_reactor_stop(&reactor);
    bpsr_reactor_write_counters(&reactor, settings->counters_dir, "scheduler", 0, &log);
    bpsr_reactor_destroy(&reactor);
    if (daemon.sched.fault.status == 0)
        return EXIT_SUCCESS;
    bpsr_log(&log, BPSR_LOG_FATAL, "%s", daemon.sched.fault.text);
    bpsr_notify_failed(settings, &daemon.sched.fault);
    return status == BPSR_ERR_CONFIG ? BPSR_EXIT_USAGE : BPSR_EXIT_FAILED;
}

static int make_token(char token[BPSR_TOKEN_BYTES], const struct bpsr_settings *settings,
                      const char *name, const struct bpsr_log *log, struct bpsr_fault *fault) {
    struct bpsr_credentials pool;
    struct bpsr_id team;
    if (!bpsr_team_parse(&team, name, strlen(name)))
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "a team's name has 1 to 16 characters: ASCII letters, digits, '_', '.' "
                         "and '-'; \"%.100s\" is not such a name",
                         name);
    if (bpsr_credentials_init(&pool, settings, fault) != 0 ||
        (bpsr_credentials_may_load(&pool) && bpsr_credentials_load(&pool, true, log, fault) != 0))
        return fault->status;
    if (!pool.has_token || !bpsr_team_is_none(pool.team))
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "a team's token is made from the pool's own; give that with --token-file");
    return bpsr_team_token(token, &pool, team, fault);
}

int bpsr_sched_print_token(const struct bpsr_settings *settings, const char *name) {
    struct bpsr_log log = bpsr_log_for(settings, "bpsr-sched");
    struct bpsr_fault fault;
    char token[BPSR_TOKEN_BYTES];
    if (make_token(token, settings, name, &log, &fault) != 0) {
        bpsr_log(&log, BPSR_LOG_FATAL, "%s", fault.text);
        return BPSR_EXIT_USAGE;
    }
    return puts(token) >= 0 && fflush(stdout) == 0 ? EXIT_SUCCESS : BPSR_EXIT_FAILED;
}
