#include "gdb.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/program.h"
#include "base/util.h"
#include "support.h"

/* The command may be a script, so gdb follows every fork. It stops whenever any process crashes
 * or exits, and after an exit it must resume from a thread that still exists. Inferior 1, a shell
 * around the command, is that anchor: it signals before it exits, and then runs alone.
 * A crash ends the session, since gdb can hang on resuming a process that is about to die. */
static const char session[] = "set confirm off\n"
                              "set print frame-info location\n"
                              "set disable-randomization off\n"
                              "set detach-on-fork off\n"
                              "set schedule-multiple on\n"
                              "handle all nostop noprint pass\n"
                              "handle SIGINT nostop noprint pass\n"
                              "handle SIGABRT SIGBUS SIGFPE SIGILL SIGSEGV SIGSYS stop print\n"
                              "run\n"
                              "while $_inferior != 1 || $_thread != 0\n"
                              "  if $_thread == 0\n"
                              "    inferior 1\n"
                              "  else\n"
                              "    if $_inferior == 1\n"
                              "      set schedule-multiple off\n"
                              "    else\n"
                              "      pipe inferior | cat >&2\n"
                              "      pipe info program | tail -n 1 >&2\n"
                              "      pipe backtrace 100 | cat >&2\n"
                              "      quit 128 + $_siginfo.si_signo\n"
                              "    end\n"
                              "  end\n"
                              "  continue\n"
                              "end\n"
                              "if $_isvoid($_exitcode)\n"
                              "  quit 128 + $_exitsignal\n"
                              "end\n"
                              "quit $_exitcode\n";
static const char anchor[] = "(exec \"$@\" >&9 9>&-); trap \"exit $?\" SYS; kill -s SYS $$";

/* gdb narrates every fork on stdout, so the command's own goes round it, as descriptor 9. */
static const char around_gdb[] =
    "command -v gdb >/dev/null && exec gdb \"$@\" 9>&1 >/dev/null\n"
    "echo \"can't run gdb: install it, or do without BYTEPS_ENABLE_GDB and --gdb\" >&2\n"
    "exit 127";

enum {
    FIRST_DESCRIPTOR_SAFE_FROM_SHELL = 10
};

/* A loop needs a command file. This one takes no writable folder and leaves nothing behind. */
static int open_session(void) {
    int memory = memfd_create("gdb-session", MFD_CLOEXEC);
    int fd = memory >= 0 ? fcntl(memory, F_DUPFD, FIRST_DESCRIPTOR_SAFE_FROM_SHELL) : -1;
    if (fd < 0 || write(fd, session, sizeof session - 1) != sizeof session - 1)
        die(BPSR_EXIT_FAILED, "can't hand gdb its commands: %s", bpsr_errno_text(errno));
    return fd;
}

struct command gdb_wrap(const struct command *command) {
    char load[64];
    snprintf(load, sizeof load, "--command=/proc/self/fd/%d", open_session());
    const char *const words[] = {
        "/bin/sh", "-c", around_gdb, "sh", "--batch", "--nx", load, "--args", /* gdb's flags */
        "/bin/sh", "-c", anchor,     "sh",                                    /* What it runs. */
    };
    struct command wrapped = {0};
    for (size_t i = 0; i < BPSR_COUNT(words); i++)
        command_add(&wrapped, words[i]);
    command_add_all(&wrapped, command->words);
    return wrapped;
}
