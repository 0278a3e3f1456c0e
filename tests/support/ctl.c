#include "tests/support/ctl.h"

#include <fcntl.h>
#include <spawn.h>
#include <string.h>

char ctl_output[256 * KIB];

int ctl_run(const struct daemon *daemon, const char *const *arguments)
{
    char path[PATH_MAX];
    const char *argv[16] = {"colld-ctl", "--socket", daemon->socket};
    for (size_t i = 0; arguments[i]; i++)
        argv[3 + i] = arguments[i];
    int ends[2];
    pid_t pid;
    posix_spawn_file_actions_t actions;
    CHECK(pipe2(ends, O_CLOEXEC) == 0);
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
    CHECK(posix_spawn(&pid, process_locate(path, "bin/colld-ctl"), &actions, NULL, (char **)argv,
                      environ) == 0);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    size_t length = 0;
    for (ssize_t got;
         (got = read(ends[0], ctl_output + length, sizeof ctl_output - 1 - length)) > 0;)
        length += (size_t)got;
    ctl_output[length] = '\0';
    close(ends[0]);
    int status = process_wait(pid, EVENTUALLY_WITHIN);
    CHECK_THAT(WIFEXITED(status), "colld-ctl %s: %s", process_fate(status), ctl_output);
    return WEXITSTATUS(status);
}

bool ctl_said(const char *const *words)
{
    for (; *words; words++)
        if (!strstr(ctl_output, *words))
            return false;
    return true;
}

void ctl_expect(const struct daemon *daemon, const char *const *arguments, const char *const *words)
{
    uint64_t deadline = clock_now() + EVENTUALLY_WITHIN;
    while (ctl_run(daemon, arguments) || !ctl_said(words))
        CHECK_THAT(clock_now() < deadline, "colld-ctl %s said:\n%s", arguments[0], ctl_output);
}
