/* The log's way to standard error. Each test runs in a child, whose standard error is a pipe. */
#include "support.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/spool.h"

enum {
    THREADS = 4,
    LINE_BYTES = 100,
    FITTING_LINES = BPSR_SPOOL_BYTES / LINE_BYTES,
};

struct child {
    pid_t pid;
    FILE *err;
    int resume; /* What the child's await_parent reads. */
};

static int from_parent;

static void await_parent(void) {
    REQUIRE(read(from_parent, &(char){0}, 1) == 0);
}

/* The child exits when body returns. */
static struct child start(void (*body)(void), int flags) {
    int err[2], resume[2];
    assert_int_equal(pipe(err) | pipe(resume) | fcntl(err[1], F_SETFL, flags), 0);
    fflush(NULL);
    pid_t pid = fork();
    assert_true(pid >= 0);
    if (pid == 0) {
        alarm(PATIENCE_MS / 1000);
        dup2(err[1], STDERR_FILENO);
        close(err[0]);
        close(resume[1]);
        from_parent = resume[0];
        body();
        REQUIRE((fcntl(STDERR_FILENO, F_GETFL) & O_NONBLOCK) == flags);
        exit(0);
    }
    close(err[1]);
    close(resume[0]);
    return (struct child){pid, fdopen(err[0], "r"), resume[1]};
}

static void expect_exit(const struct child *child) {
    int status;
    assert_int_equal(waitpid(child->pid, &status, 0), child->pid);
    assert_int_equal(status, 0);
}

static void expect_end_of_output(const struct child *child) {
    assert_int_equal(fgetc(child->err), EOF);
    fclose(child->err);
    close(child->resume);
}

static void write_numbered(uint32_t thread, long number) {
    char line[LINE_BYTES + 1];
    snprintf(line, sizeof line, "%u %*ld\n", thread % 10, LINE_BYTES - 3, number);
    bpsr_spool_write(line, LINE_BYTES);
}

/* As a reactor would. */
static void write_many(void *count, uint32_t thread) {
    bpsr_spool_never_wait();
    for (long number = 0; number < *(long *)count; number++)
        write_numbered(thread, number);
}

/* ---- A reader that keeps up ---- */

static void write_from_threads(void) {
    REQUIRE(bpsr_spool_hold() == 0);
    in_threads(THREADS, write_many, &(long){FITTING_LINES / THREADS});
    await_parent();
}

static void expect_all_in_order(int flags) {
    struct child child = start(write_from_threads, flags);
    long next[THREADS] = {0};
    for (int i = 0; i < FITTING_LINES / THREADS * THREADS; i++) {
        char line[2 * LINE_BYTES];
        assert_non_null(fgets(line, sizeof line, child.err));
        assert_int_equal(strlen(line), LINE_BYTES);
        assert_in_range(line[0], '0', '0' + THREADS - 1);
        assert_int_equal(strtol(line + 1, NULL, 10), next[line[0] - '0']++);
    }
    close(child.resume);
    child.resume = -1;
    expect_exit(&child);
    expect_end_of_output(&child);
}

static void test_lines_of_many_threads_come_whole_and_in_order(void **state) {
    (void)state;
    expect_all_in_order(0);
}

static void test_a_nonblocking_descriptor_loses_none(void **state) {
    (void)state;
    expect_all_in_order(O_NONBLOCK);
}

/* ---- One that doesn't ---- */

static void overflow(void) {
    REQUIRE(bpsr_spool_hold() == 0);
    in_threads(1, write_many, &(long){2L * FITTING_LINES});
}

static void overflow_and_stop(void) {
    overflow();
    raise(SIGSTOP);
    await_parent();
}

static void test_a_gap_is_reported_with_its_count(void **state) {
    (void)state;
    struct child child = start(overflow_and_stop, 0);
    assert_int_equal(waitpid(child.pid, NULL, WUNTRACED), child.pid);
    kill(child.pid, SIGCONT);
    long next = 0, gaps = 0;
    while (next < 2L * FITTING_LINES) {
        char line[2 * LINE_BYTES];
        assert_non_null(fgets(line, sizeof line, child.err));
        const char *gap = strstr(line, "dropped ");
        gaps += gap != NULL;
        if (gap != NULL)
            next += strtol(gap + strlen("dropped "), NULL, 10);
        else
            assert_int_equal(strtol(line + 1, NULL, 10), next++);
    }
    assert_true(gaps > 0);
    assert_int_equal(next, 2L * FITTING_LINES);
    close(child.resume);
    child.resume = -1;
    expect_exit(&child);
    expect_end_of_output(&child);
}

/* If each of these waited, the alarm would come first. */
static void overflow_and_go_on(void) {
    overflow();
    for (int i = 0; i < PATIENCE_MS; i++)
        write_numbered(1, i);
    bpsr_spool_release();
}

static void test_a_stuck_reader_holds_neither_callers_nor_the_exit(void **state) {
    (void)state;
    struct child child = start(overflow_and_go_on, 0);
    expect_exit(&child);
    fclose(child.err);
    close(child.resume);
}

/* ---- Ends ---- */

static void queue_line(void *line, uint32_t thread) {
    (void)thread;
    bpsr_spool_never_wait();
    bpsr_spool_write(line, strlen(line));
}

static void fork_and_end(void) {
    REQUIRE(bpsr_spool_hold() == 0);
    in_threads(1, queue_line, (char[]){"before\n"});
    pid_t pid = fork();
    if (pid == 0) {
        bpsr_spool_write("child\n", strlen("child\n"));
        _exit(0);
    }
    REQUIRE(waitpid(pid, NULL, 0) == pid);
    in_threads(1, queue_line, (char[]){"last\n"});
}

static void test_each_line_appears_once_across_a_fork_and_exits(void **state) {
    (void)state;
#ifdef __SANITIZE_THREAD__
    skip(); /* It can't follow a thread that starts after a fork among threads. */
#endif
    struct child child = start(fork_and_end, 0);
    expect_exit(&child);
    char output[64] = "";
    assert_true(fread(output, 1, sizeof output - 1, child.err) > 0);
    assert_string_equal(output, "before\nchild\nlast\n");
    expect_end_of_output(&child);
}

static void write_unheld(void *unused, uint32_t thread) {
    (void)unused;
    for (long number = 0; number < 100; number++)
        write_numbered(thread, number);
}

/* Writers start and retire all the time. */
static void write_unheld_and_vanish(void) {
    int threads = count_entries("/proc/self/task");
    in_threads(THREADS, write_unheld, NULL);
    /* A sanitizer adds one of its own with the first. */
#ifdef __SANITIZE_THREAD__
    threads++;
#endif
    while (count_entries("/proc/self/task") > threads)
        sleep_ms(1);
    _exit(0);
}

static void test_without_a_holder_lines_appear_and_no_thread_stays(void **state) {
    (void)state;
    struct child child = start(write_unheld_and_vanish, 0);
    char line[2 * LINE_BYTES];
    for (int i = 0; i < THREADS * 100; i++)
        assert_non_null(fgets(line, sizeof line, child.err));
    expect_exit(&child);
    expect_end_of_output(&child);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_lines_of_many_threads_come_whole_and_in_order),
        cmocka_unit_test(test_a_nonblocking_descriptor_loses_none),
        cmocka_unit_test(test_a_gap_is_reported_with_its_count),
        cmocka_unit_test(test_a_stuck_reader_holds_neither_callers_nor_the_exit),
        cmocka_unit_test(test_each_line_appears_once_across_a_fork_and_exits),
        cmocka_unit_test(test_without_a_holder_lines_appear_and_no_thread_stays),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
