#include "observer/metrics.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/keyvalq_struct.h>
#include <event2/listener.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/parse.h"
#include "net/listener.h"
#include "observer/exposition.h"
#include "reactor/socket.h"

enum {
    TIMEOUT_SECONDS = 5,
    MOST_HEADER_BYTES = 8192,
    /* evhttp can't limit its connections, so it is made anew after so many, which closes them. */
    MOST_CONNECTIONS = 128,
};

struct bpsr_metrics {
    struct bpsr_core *core;
    struct bpsr_locator job;
    int listener, stop;
    struct event_base *base;
    struct event *stopping, *renewal;
    struct evhttp *http;
    struct evconnlistener *accepting;
    uint32_t connections;
    pthread_t thread;
};

/* As in /metrics?job=resnet. */
static struct bpsr_question read_question(struct evhttp_request *request) {
    const char *query = evhttp_uri_get_query(evhttp_request_get_evhttp_uri(request));
    struct bpsr_question question = {0};
    struct evkeyvalq fields;
    if (query == NULL || evhttp_parse_query_str(query, &fields) != 0)
        return question;
    const char *name = evhttp_find_header(&fields, "job");
    question.name = bpsr_name_part(name != NULL ? name : "").hash;
    evhttp_clear_headers(&fields);
    return question;
}

static bool has_name(const struct bpsr_survey *surveys, uint32_t count, const char *name) {
    while (count > 0 && strcmp(surveys[count - 1].overview.job.name.text, name) != 0)
        count--;
    return count > 0;
}

/* Follows the first survey with one for each job that it lists, and gives the count of all. A name
 * is shown once, though its last run may still be ending. */
static uint32_t survey_others(const struct bpsr_metrics *metrics, struct bpsr_survey *surveys) {
    const struct bpsr_overview *first = &surveys->overview;
    uint32_t count = 1;
    for (uint32_t i = 0; i < bpsr_overview_listed(first); i++) {
        struct bpsr_question question = {.serial = first->others[i].serial};
        struct bpsr_fault fault;
        if (has_name(surveys, count, first->others[i].name.text))
            continue;
        if (bpsr_survey_take(&surveys[count], metrics->core, &metrics->job, question, &fault) ==
                0 &&
            surveys[count].overview.has_job)
            count++;
        else
            bpsr_survey_destroy(&surveys[count]);
    }
    return count;
}

/* False if the scheduler doesn't answer. */
static bool print_page(FILE *out, const struct bpsr_metrics *metrics,
                       struct bpsr_question question) {
    struct bpsr_survey *surveys = calloc(BPSR_MOST_LISTED_JOBS + 1, sizeof *surveys);
    struct bpsr_fault fault;
    if (surveys == NULL)
        return false;
    const struct bpsr_overview *first = &surveys->overview;
    bool answers = bpsr_survey_take(surveys, metrics->core, &metrics->job, question, &fault) == 0;
    bool wants_all = answers && bpsr_id_equal(question.name, (struct bpsr_id){0});
    uint32_t count = wants_all ? survey_others(metrics, surveys) : 1;
    /* Among other jobs, its zeros would read as one that has stopped. */
    bool skips_first = !first->has_job && first->other_count > 0;
    if (answers)
        bpsr_exposition_print(out, surveys + skips_first, count - skips_first,
                              first->other_count + (first->has_job != 0));
    while (count > 0)
        bpsr_survey_destroy(&surveys[--count]);
    free(surveys);
    return answers;
}

static void reply(struct evhttp_request *request, void *metrics) {
    char *text = NULL;
    size_t length = 0;
    FILE *out = open_memstream(&text, &length);
    bool is_printed = out != NULL && print_page(out, metrics, read_question(request));
    if (out != NULL && fclose(out) == 0 && is_printed &&
        evbuffer_add(evhttp_request_get_output_buffer(request), text, length) == 0) {
        evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type",
                          "text/plain; version=0.0.4; charset=utf-8");
        evhttp_send_reply(request, HTTP_OK, "OK", NULL);
    } else {
        evhttp_send_error(request, HTTP_SERVUNAVAIL, NULL);
    }
    free(text);
}

static struct bufferevent *count_connection(struct event_base *base, void *argument) {

    struct bpsr_metrics *metrics = argument;
    if (++metrics->connections == MOST_CONNECTIONS) {
        evconnlistener_disable(metrics->accepting);
        evtimer_add(metrics->renewal, (&(struct timeval){.tv_sec = 2}));
    }
    /* evhttp would buffer all the requests of a client that reads no reply. */
    struct bufferevent *stream = bufferevent_socket_new(base, -1, 0);
    if (stream != NULL)
        bufferevent_setwatermark(stream, EV_READ, 0, 2 * (size_t)MOST_HEADER_BYTES);
    return stream;
}

/* The port stays readable while descriptors are short, and libevent would spin and complain. */
static void accept_failed(struct evconnlistener *listener, void *argument) {
    (void)listener;
    (void)argument;
    nanosleep(&(struct timespec){.tv_nsec = 100 * BPSR_MILLISECOND}, NULL);
}

static bool serve_anew(struct bpsr_metrics *metrics) {
    if (metrics->http != NULL)
        evhttp_free(metrics->http);
    metrics->connections = 0;
    if ((metrics->http = evhttp_new(metrics->base)) == NULL)
        return false;
    evhttp_set_timeout(metrics->http, TIMEOUT_SECONDS);
    evhttp_set_max_headers_size(metrics->http, MOST_HEADER_BYTES);
    evhttp_set_max_body_size(metrics->http, 0);
    evhttp_set_allowed_methods(metrics->http, EVHTTP_REQ_GET);
    evhttp_set_bevcb(metrics->http, count_connection, metrics);
    metrics->accepting =
        evconnlistener_new(metrics->base, NULL, NULL, LEV_OPT_CLOSE_ON_EXEC, 0, metrics->listener);
    if (metrics->accepting == NULL)
        return false;
    evconnlistener_set_error_cb(metrics->accepting, accept_failed);
    if (evhttp_bind_listener(metrics->http, metrics->accepting) == NULL) {
        evconnlistener_free(metrics->accepting);
        return false;
    }
    return evhttp_set_cb(metrics->http, "/metrics", reply, metrics) == 0;
}

static void on_renewal(evutil_socket_t fd, short what, void *argument) {
    (void)fd;
    (void)what;
    struct bpsr_metrics *metrics = argument;
    if (!serve_anew(metrics))
        evtimer_add(metrics->renewal, (&(struct timeval){.tv_sec = 1}));
}

static void on_stop(evutil_socket_t fd, short what, void *argument) {
    (void)fd;
    (void)what;
    event_base_loopbreak(argument);
}

static void *run(void *argument) {
    pthread_setname_np(pthread_self(), "bpsr-metrics");
    event_base_dispatch(argument);
    return NULL;
}

/* ---- Starting and stopping ---- */

static void destroy(struct bpsr_metrics *metrics) {
    if (metrics->http != NULL)
        evhttp_free(metrics->http);
    if (metrics->renewal != NULL)
        event_free(metrics->renewal);
    if (metrics->stopping != NULL)
        event_free(metrics->stopping);
    if (metrics->base != NULL)
        event_base_free(metrics->base);
    if (metrics->stop >= 0)
        close(metrics->stop);
    bpsr_socket_close(metrics->listener);
    free(metrics);
}

/* A bare port is bound where the scheduler's own is. Returns the descriptor, or a status. */
static int listen_on(const char *setting, const struct bpsr_endpoint *scheduler,
                     struct bpsr_fault *fault) {
    struct bpsr_endpoint endpoint = *scheduler;
    struct bpsr_address address;
    int64_t port = 0;
    bool is_bare = bpsr_parse_integer(setting, &port);
    if (!is_bare && !bpsr_parse_endpoint(setting, endpoint.host, sizeof endpoint.host, &port))
        port = 0;
    if (is_bare ? bpsr_endpoint_is_abstract(scheduler) : strcmp(endpoint.host, "localhost") == 0)
        bpsr_text_copy(endpoint.host, sizeof endpoint.host, "127.0.0.1");
    endpoint.port = (uint16_t)port;
    if (port < 1 || port > UINT16_MAX || bpsr_endpoint_is_abstract(&endpoint) ||
        (!is_bare && !bpsr_address_parse(&address, endpoint.host, endpoint.port)))
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "BPSR_METRICS_PORT is \"%.100s\", but it must be a port, or a numeric "
                         "address and a port, such as 9400 or 0.0.0.0:9400",
                         setting);
    int fd = is_bare ? bpsr_listen_at(&endpoint, NULL) : bpsr_socket_listen(&address);
    if (fd < 0)
        return bpsr_fail(fault, BPSR_ERR_CONFIG,
                         "can't serve metrics on %.100s: %s; change BPSR_METRICS_PORT", setting,
                         bpsr_errno_text(-fd));
    return fd;
}

static bool prepare(struct bpsr_metrics *metrics) {
    if ((metrics->stop = eventfd(0, EFD_CLOEXEC)) < 0 ||
        (metrics->base = bpsr_event_base_new()) == NULL)
        return false;
    metrics->stopping = event_new(metrics->base, metrics->stop, EV_READ, on_stop, metrics->base);
    metrics->renewal = evtimer_new(metrics->base, on_renewal, metrics);
    return metrics->stopping != NULL && metrics->renewal != NULL &&
           event_add(metrics->stopping, NULL) == 0 && serve_anew(metrics);
}

int bpsr_metrics_start(struct bpsr_metrics **metrics, const struct bpsr_settings *settings,
                       struct bpsr_core *core, const struct bpsr_endpoint *listens_at,
                       const struct bpsr_locator *job, struct bpsr_fault *fault) {
    *metrics = NULL;
    if (settings->metrics[0] == '\0')
        return 0;
    int listener = listen_on(settings->metrics, listens_at, fault);
    if (listener < 0)
        return listener;
    struct bpsr_metrics *fresh = malloc(sizeof *fresh);
    if (fresh == NULL) {
        bpsr_socket_close(listener);
    } else {
        *fresh = (struct bpsr_metrics){.core = core, .job = *job, .listener = listener};
        if (prepare(fresh) && bpsr_thread_start(&fresh->thread, run, fresh->base) == 0) {
            *metrics = fresh;
            return 0;
        }
        destroy(fresh);
    }
    return bpsr_fail(fault, BPSR_ERR_RESOURCE,
                     "out of memory, descriptors or threads for the metrics; raise the limit, or "
                     "unset BPSR_METRICS_PORT");
}

void bpsr_metrics_stop(struct bpsr_metrics *metrics) {
    if (metrics == NULL)
        return;
    eventfd_write(metrics->stop, 1);
    pthread_join(metrics->thread, NULL);
    destroy(metrics);
}
