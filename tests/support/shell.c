#include "tests/support/shell.h"

#include "cli/run/process.h"
#include <fcntl.h>
#include <ftw.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#define TIMEOUT (60 * SECOND)

static const char prelude[] =
    "exec >out 2>err\n"
    "unset COLL_JOB COLL_LANE COLL_TOKEN\n"
    "export PATH=\"$1:$PATH\" TMPDIR=\"$PWD/tmp\" COLLD_SOCKET=\"$PWD/colld.sock\"\n"
    "await() { until [ -s \"$1\" ]; do sleep 0.01; done; }\n"
    "export -f await\n"
    "eval \"$2\"\n";

int shell_setup(void **state)
{
    struct shell *shell = *state = calloc(1, sizeof *shell);
    if (!shell)
        return -1;
    *shell = (struct shell){.folder = "/tmp/colld-test.XXXXXX"};
    /* Whatever a command leaves running then becomes a child of this process. */
    return prctl(PR_SET_CHILD_SUBREAPER, 1) < 0 || !mkdtemp(shell->folder) ? -1 : 0;
}

static int entry_remove(const char *path, UNUSED const struct stat *status, UNUSED int type,
                        UNUSED struct FTW *position)
{
    return remove(path);
}

int shell_teardown(void **state)
{
    CLEANUP(free_pointer) struct shell *shell = *state;
    process_kill_descendants(NULL);
    return nftw(shell->folder, entry_remove, 8, FTW_DEPTH | FTW_PHYS);
}

static const char *shell_path(const struct shell *shell, const char *name)
{
    static char path[128];
    snprintf(path, sizeof path, "%s/%s", shell->folder, name);
    return path;
}

static void shell_enter(const void *context)
{
    const struct shell *shell = context;
    signal(SIGHUP, SIG_DFL);
    if (setpgid(0, 0) < 0 || chdir(shell->folder) < 0)
        _exit(125);
}

void shell_start(struct shell *shell, const char *script)
{
    assert_return_code(mkdir(shell_path(shell, "tmp"), 0700), 0);
    const char *command[] = {"bash", "-c", prelude, "bash", BIN_DIR, script, NULL};
    shell->pid = process_start(&(struct process_spec){.command = (char *const *)command,
                                                      .orphan_signal = SIGKILL,
                                                      .prepare = shell_enter,
                                                      .context = shell});
    assert_true(shell->pid > 0);
}

static void shell_read(const struct shell *shell, const char *name, char *text, size_t size)
{
    CLEANUP(close_fd) int fd = open(shell_path(shell, name), O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? 0 : read(fd, text, size - 1);
    text[length > 0 ? length : 0] = '\0';
}

static void shell_pause(const struct shell *shell, uint64_t deadline, const char *awaited)
{
    if (clock_now() > deadline) {
        char errors[512];
        shell_read(shell, "err", errors, sizeof errors);
        fail_msg("gave up waiting for %s; stderr:\n%s", awaited, errors);
    }
    struct timespec pause = timespec_from(2 * MILLISECOND);
    nanosleep(&pause, NULL);
}

void shell_await_file(const struct shell *shell, const char *name)
{
    for (uint64_t deadline = clock_now() + TIMEOUT; access(shell_path(shell, name), F_OK) < 0;)
        shell_pause(shell, deadline, name);
}

void shell_finish(struct shell *shell, int status)
{
    uint64_t deadline = clock_now() + TIMEOUT;
    int wait_status = 0;
    while (waitpid(shell->pid, &wait_status, WNOHANG) == 0)
        shell_pause(shell, deadline, "the command");
    while (WIFSIGNALED(wait_status) && waitpid(-1, NULL, WNOHANG) >= 0)
        shell_pause(shell, deadline, "the command's descendants");
    shell->status = process_exit_status(wait_status);
    shell_read(shell, "out", shell->out, sizeof shell->out);
    shell_read(shell, "err", shell->err, sizeof shell->err);
    if (shell->status != status)
        fail_msg("status %d, not %d; stderr:\n%s", shell->status, status, shell->err);
    if (waitpid(-1, NULL, WNOHANG) >= 0)
        fail_msg("%s", "a process was left behind");
    if (rmdir(shell_path(shell, "tmp")) < 0)
        fail_msg("%s", "a temporary file was left behind");
}

void shell_run(struct shell *shell, int status, const char *format, ...)
{
    char script[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(script, sizeof script, format, arguments);
    va_end(arguments);
    shell_start(shell, script);
    shell_finish(shell, status);
}

void assert_contains(const char *text, const char *part)
{
    if (!strstr(text, part))
        fail_msg("\"%s\" is not in:\n%s", part, text);
}
