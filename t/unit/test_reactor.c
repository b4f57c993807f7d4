#include "support.h"

#include <errno.h>
#include <unistd.h>

/* ---- Timers ---- */

enum {
    TIMERS = 200
};

struct alarm {
    struct bpsr_timer timer;
    struct alarms *all;
    int64_t due_ns;
    uint32_t started; /* Among equal times, the earlier start fires first. */
    bool wanted;
};

struct alarms {
    struct bpsr_core *core;
    struct alarm each[TIMERS];
    const struct alarm *last;
    uint32_t left;
    struct bpsr_gate done;
};

static void ring(struct bpsr_timer *timer) {
    struct alarm *alarm = BPSR_CONTAINER(timer, struct alarm, timer);
    const struct alarm *last = alarm->all->last;
    REQUIRE(alarm->wanted && !bpsr_timer_running(timer));
    REQUIRE(bpsr_clock_ns() >= alarm->due_ns);
    REQUIRE(last == NULL || last->due_ns < alarm->due_ns ||
            (last->due_ns == alarm->due_ns && last->started < alarm->started));
    alarm->wanted = false;
    alarm->all->last = alarm;
    if (--alarm->all->left == 0)
        bpsr_gate_open(&alarm->all->done);
}

static void set_alarms(void *context) {
    struct alarms *all = context;
    struct random random = random_stream(0);
    for (uint32_t step = 0; step < 3 * TIMERS; step++) {
        struct alarm *alarm = &all->each[random_below(&random, TIMERS)];
        REQUIRE(bpsr_timer_running(&alarm->timer) == alarm->wanted);
        all->left -= alarm->wanted;
        alarm->wanted = random_below(&random, 4) != 0;
        all->left += alarm->wanted;
        int64_t delay_ns = random_below(&random, 30) * BPSR_MILLISECOND;
        alarm->all = all;
        alarm->due_ns = all->core->now_ns + delay_ns;
        alarm->started = step;
        if (alarm->wanted)
            bpsr_timer_start(all->core, &alarm->timer, delay_ns, ring);
        else
            bpsr_timer_stop(all->core, &alarm->timer);
    }
}

static void test_timers_fire_once_in_order_and_never_early(void **state) {
    struct bpsr_reactor *reactor = start_reactor(state, 1);
    struct alarms *all = allocate(sizeof *all);
    all->core = reactor->cores;
    run_on(all->core, set_alarms, all);
    await(&all->done);
    stop_reactor(reactor);
    free(all);
}

/* ---- Tasks ---- */

struct chores {
    struct bpsr_core *core;
    struct bpsr_task first, cancelled, second;
    char log[8];
    size_t count;
    uint64_t turn;
    struct bpsr_gate done;
};

static void never(struct bpsr_task *task) {
    REQUIRE(task == NULL);
}

static void run_first(struct bpsr_task *task) {
    struct chores *chores = BPSR_CONTAINER(task, struct chores, first);
    REQUIRE(chores->core->counters.turns == chores->turn);
    chores->log[chores->count++] = '1';
    if (chores->count == 1)
        bpsr_task_schedule(chores->core, task, run_first);
    else
        bpsr_gate_open(&chores->done);
}

static void run_second(struct bpsr_task *task) {
    struct chores *chores = BPSR_CONTAINER(task, struct chores, second);
    chores->log[chores->count++] = '2';
}

static void schedule_chores(void *context) {
    struct chores *chores = context;
    chores->turn = chores->core->counters.turns;
    bpsr_task_cancel(&chores->first);
    bpsr_task_schedule(chores->core, &chores->first, run_first);
    bpsr_task_schedule(chores->core, &chores->cancelled, never);
    bpsr_task_schedule(chores->core, &chores->second, run_second);
    bpsr_task_schedule(chores->core, &chores->first, run_first);
    bpsr_task_cancel(&chores->cancelled);
    REQUIRE(chores->count == 0);
}

static void test_tasks_run_once_at_the_end_of_the_turn(void **state) {
    struct bpsr_reactor *reactor = start_reactor(state, 1);
    struct chores chores = {.core = reactor->cores};
    run_on(chores.core, schedule_chores, &chores);
    await(&chores.done);
    stop_reactor(reactor);
    assert_string_equal(chores.log, "121");
}

/* ---- Requests ---- */

struct request {
    struct bpsr_io io;
    struct bpsr_core *core;
    struct iovec vector;
    char bytes[8];
    int result, completions;
    bool cancel_at_once;
    struct bpsr_gate done;
};

static void request_done(struct bpsr_io *io, int result) {
    struct request *request = BPSR_CONTAINER(io, struct request, io);
    request->result = result;
    REQUIRE(++request->completions == 1);
    bpsr_io_cancel(request->core, io);
    bpsr_io_release(request->core, io);
    bpsr_gate_open(&request->done);
}

static void cancel_request(void *context) {
    struct request *request = context;
    bpsr_io_cancel(request->core, &request->io);
    bpsr_io_cancel(request->core, &request->io);
    REQUIRE(request->completions == 0);
}

static void submit_request(void *context) {
    struct request *request = context;
    bpsr_io_submit(request->core, &request->io);
    REQUIRE(request->completions == 0 && bpsr_io_busy(&request->io));
    if (request->cancel_at_once)
        cancel_request(request);
}

static void start_request(struct request *request, struct bpsr_core *core, enum bpsr_io_kind kind,
                          int fd, bool cancel_at_once) {
    *request = (struct request){.io = {.kind = kind, .fd = fd, .done = request_done},
                                .core = core,
                                .vector = {request->bytes, sizeof request->bytes},
                                .cancel_at_once = cancel_at_once};
    request->io.message = (struct msghdr){.msg_iov = &request->vector, .msg_iovlen = 1};
    run_on(core, submit_request, request);
}

static int result_of(struct request *request) {
    await(&request->done);
    return request->result;
}

static void test_requests_move_bytes_and_see_the_end(void **state) {
    struct bpsr_reactor *reactor = start_reactor(state, 1);
    struct request request;
    int fds[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) == 0);
    start_request(&request, reactor->cores, BPSR_IO_WRITABLE, fds[0], false);
    assert_true(result_of(&request) >= 0);
    start_request(&request, reactor->cores, BPSR_IO_RECEIVE, fds[0], false);
    assert_false(bpsr_gate_wait(&request.done, bpsr_deadline_ns(10)));
    assert_int_equal(write(fds[1], "abc", 3), 3);
    assert_int_equal(result_of(&request), 3);
    assert_string_equal(request.bytes, "abc");
    close(fds[1]);
    start_request(&request, reactor->cores, BPSR_IO_RECEIVE, fds[0], false);
    assert_int_equal(result_of(&request), 0);
    /* A SIGPIPE would end the test. */
    start_request(&request, reactor->cores, BPSR_IO_SEND, fds[0], false);
    assert_int_equal(result_of(&request), -EPIPE);
    close(fds[0]);
    stop_reactor(reactor);
}

static void test_a_cancelled_request_completes_once(void **state) {
    static const char filler[4096];
    struct bpsr_reactor *reactor = start_reactor(state, 1);
    struct request request;
    int fds[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) == 0);
    while (write(fds[0], filler, sizeof filler) > 0)
        continue;
    for (enum bpsr_io_kind kind = BPSR_IO_RECEIVE; kind <= BPSR_IO_WRITABLE; kind++) {
        start_request(&request, reactor->cores, kind, fds[0], true);
        assert_int_equal(result_of(&request), -ECANCELED);
        start_request(&request, reactor->cores, kind, fds[0], false);
        assert_false(bpsr_gate_wait(&request.done, bpsr_deadline_ns(2)));
        run_on(reactor->cores, cancel_request, &request);
        assert_int_equal(result_of(&request), -ECANCELED);
    }
    close(fds[0]);
    close(fds[1]);
    stop_reactor(reactor);
}

/* ---- Mail ---- */

enum {
    CORES = 3,
    SENDERS = 4,
    LETTERS = 5000, /* From each sender to each core: several times what a ring holds. */
};

struct letter {
    struct bpsr_mail mail;
    struct office *office;
    uint32_t from, to, number;
};

struct office {
    struct bpsr_reactor *reactor;
    struct letter letters[SENDERS][CORES][LETTERS];
    uint32_t next[SENDERS][CORES];
    atomic_uint streams_left;
    struct bpsr_gate done;
};

static void read_letter(struct bpsr_mail *mail) {
    struct letter *letter = BPSR_CONTAINER(mail, struct letter, mail);
    struct office *office = letter->office;
    REQUIRE(bpsr_core_is_current(&office->reactor->cores[letter->to]));
    REQUIRE(letter->number == office->next[letter->from][letter->to]++);
    if (letter->number == LETTERS - 1 && atomic_fetch_sub(&office->streams_left, 1) == 1)
        bpsr_gate_open(&office->done);
}

static struct bpsr_mail *write_letter(struct office *office, uint32_t from, uint32_t to,
                                      uint32_t number) {
    struct letter *letter = &office->letters[from][to][number];
    *letter = (struct letter){.office = office, .from = from, .to = to, .number = number};
    return &letter->mail;
}

struct burst {
    struct office *office;
    uint32_t from, first, end;
};

static void send_burst(void *context) {
    struct burst *burst = context;
    struct bpsr_core *cores = burst->office->reactor->cores;
    uint32_t read_here = burst->office->next[burst->from][burst->from];
    for (uint32_t number = burst->first; number < burst->end; number++) {
        for (uint32_t to = 0; to < CORES; to++)
            bpsr_mail_send(&cores[burst->from], &cores[to],
                           write_letter(burst->office, burst->from, to, number), read_letter);
    }
    REQUIRE(burst->office->next[burst->from][burst->from] == read_here);
}

static void send_letters(void *context, uint32_t from) {
    struct random random = random_stream(from);
    for (struct burst burst = {context, from, 0, 0}; burst.end < LETTERS;) {
        burst.first = burst.end;
        burst.end += burst.first == 0 ? LETTERS / 2 : random_below(&random, 300);
        burst.end = (uint32_t)bpsr_min(burst.end, LETTERS);
        run_on(&burst.office->reactor->cores[from], send_burst, &burst);
    }
}

static void post_letters(void *context, uint32_t from) {
    struct office *office = context;
    for (uint32_t number = 0; number < LETTERS; number++) {
        for (uint32_t to = 0; to < CORES; to++)
            bpsr_mail_post(&office->reactor->cores[to], write_letter(office, from, to, number),
                           read_letter);
    }
}

static void deliver_all(void **state, uint32_t senders, void (*send)(void *, uint32_t)) {
    struct bpsr_reactor *reactor = start_reactor(state, CORES);
    struct office *office = allocate(sizeof *office);
    office->reactor = reactor;
    office->streams_left = senders * CORES;
    in_threads(senders, send, office);
    await(&office->done);
    stop_reactor(reactor);
    free(office);
}

static void test_mail_between_cores_stays_in_order_beyond_a_full_ring(void **state) {
    deliver_all(state, CORES, send_letters);
}

static void test_posts_from_several_threads_stay_in_order(void **state) {
    deliver_all(state, SENDERS, post_letters);
}

/* With one message in flight and no timer, a single lost wake-up stops everything. */
struct baton {
    struct bpsr_mail mail;
    struct bpsr_core *cores;
    uint32_t holder, passes_left;
    struct random random;
    struct bpsr_gate done;
};

/* Moves the next message across the moment at which its receiver goes to sleep. */
static void dither(struct random *random) {
    for (int64_t until_ns = bpsr_clock_ns() + random_below(random, 4000);
         bpsr_clock_ns() < until_ns;)
        continue;
}

static void pass_baton(struct bpsr_mail *mail) {
    struct baton *baton = BPSR_CONTAINER(mail, struct baton, mail);
    if (baton->passes_left-- == 0) {
        bpsr_gate_open(&baton->done);
        return;
    }
    struct bpsr_core *from = &baton->cores[baton->holder];
    baton->holder = random_below(&baton->random, CORES);
    dither(&baton->random);
    bpsr_mail_send(from, &baton->cores[baton->holder], mail, pass_baton);
}

static void do_nothing(void *context) {
    (void)context;
}

static void test_no_wake_up_is_lost(void **state) {
    struct bpsr_reactor *reactor = start_reactor(state, CORES);
    struct baton baton = {
        .cores = reactor->cores, .passes_left = 10000, .random = random_stream(0)};
    bpsr_mail_post(reactor->cores, &baton.mail, pass_baton);
    await(&baton.done);
    for (int i = 0; i < 5000; i++) {
        dither(&baton.random);
        run_on(reactor->cores, do_nothing, NULL);
    }
    stop_reactor(reactor);
}

static void test_an_idle_core_sleeps(void **state) {
    struct bpsr_reactor *reactor = start_reactor(state, 1);
    run_on(reactor->cores, do_nothing, NULL);
    sleep_ms(50);
    bpsr_reactor_stop(reactor);
    assert_in_range(reactor->cores[0].counters.turns, 1, 10);
    bpsr_reactor_destroy(reactor);
    free(reactor);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_BOTH_BACKENDS(test_timers_fire_once_in_order_and_never_early),
        ON_BOTH_BACKENDS(test_tasks_run_once_at_the_end_of_the_turn),
        ON_BOTH_BACKENDS(test_requests_move_bytes_and_see_the_end),
        ON_BOTH_BACKENDS(test_a_cancelled_request_completes_once),
        ON_BOTH_BACKENDS(test_mail_between_cores_stays_in_order_beyond_a_full_ring),
        ON_BOTH_BACKENDS(test_posts_from_several_threads_stay_in_order),
        ON_BOTH_BACKENDS(test_no_wake_up_is_lost),
        ON_BOTH_BACKENDS(test_an_idle_core_sleeps),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
