#include "cli/run/process.h"

#include "base/process.h"
#include "base/program.h"
#include "base/text.h"
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>

/* Releasing a large address space or a GPU context takes a while, even after SIGKILL. */
#define KILL_TIMEOUT (30 * SECOND)

/* Returns only on failure, with errno set. */
static void child_exec(const struct process_spec *spec, pid_t parent)
{
    if (prctl(PR_SET_PDEATHSIG, spec->orphan_signal) < 0 || getppid() != parent)
        return;
    if (!spec->keeps_stdin) {
        close(STDIN_FILENO);
        if (open("/dev/null", O_RDONLY) < 0)
            return;
    }
    spec->prepare(spec->context);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    execvp(spec->command[0], spec->command);
}

pid_t process_start(const struct process_spec *spec)
{
    int report[2], error;
    if (pipe2(report, O_CLOEXEC) < 0)
        return -1;
    pid_t parent = getpid(), pid = fork();
    if (pid == 0) {
        child_exec(spec, parent);
        error = errno;
        _exit(write(report[1], &error, sizeof error) < 0 ? 126 : 127);
    }
    error = errno;
    close(report[1]);
    if (pid > 0 && read(report[0], &error, sizeof error) > 0) {
        waitpid(pid, NULL, 0);
        pid = -1;
    }
    close(report[0]);
    errno = error;
    return pid;
}

pid_t process_hold_group(pid_t group)
{
    pid_t parent = getpid(), holder = fork();
    if (holder > 0)
        setpgid(holder, group);
    if (holder)
        return holder;
    sigset_t all;
    sigfillset(&all);
    while (!prctl(PR_SET_PDEATHSIG, SIGKILL) && getppid() == parent)
        sigsuspend(&all);
    _exit(EXIT_FAILURE);
}

void process_release_group(pid_t holder)
{
    if (holder > 0)
        setpgid(holder, holder);
}

int process_exit_status(int wait_status)
{
    return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

const char *process_end_describe(char text[PROCESS_END_SIZE], int wait_status)
{
    if (!WIFSIGNALED(wait_status))
        snprintf(text, PROCESS_END_SIZE, "exited with status %d", WEXITSTATUS(wait_status));
    else if (sigabbrev_np(WTERMSIG(wait_status)))
        snprintf(text, PROCESS_END_SIZE, "was killed by SIG%s",
                 sigabbrev_np(WTERMSIG(wait_status)));
    else
        snprintf(text, PROCESS_END_SIZE, "was killed by signal %d", WTERMSIG(wait_status));
    return text;
}

/* Scans /proc, since not every kernel has /proc/self/task/TID/children. */
void process_list_children(struct process_list *children)
{
    children->count = 0;
    siginfo_t any;
    if (waitid(P_ALL, 0, &any, WEXITED | WNOHANG | WNOWAIT) < 0)
        return;
    DIR *proc = opendir("/proc");
    if (!proc)
        return;
    pid_t self = getpid();
    for (struct dirent *entry;
         children->count < ARRAY_SIZE(children->pids) && (entry = readdir(proc));) {
        uint64_t pid;
        if (text_to_number(entry->d_name, INT_MAX, &pid) &&
            (pid_t)process_parent((uint32_t)pid) == self)
            children->pids[children->count++] = (pid_t)pid;
    }
    closedir(proc);
}

static bool list_contains(const struct process_list *list, pid_t pid)
{
    for (size_t i = 0; list && i < list->count; i++)
        if (list->pids[i] == pid)
            return true;
    return false;
}

/* Returns a child that was still there, or 0. An unreaped child's pid cannot be reused. */
static pid_t children_kill(const struct process_list *spared)
{
    struct process_list children;
    process_list_children(&children);
    pid_t found = 0;
    for (size_t i = 0; i < children.count; i++) {
        if (list_contains(spared, children.pids[i]))
            continue;
        found = children.pids[i];
        kill(found, SIGKILL);
        waitpid(found, NULL, WNOHANG);
    }
    return found;
}

/* Each generation becomes this process's children as the one before it dies. */
void process_kill_descendants(const struct process_list *spared)
{
    uint64_t deadline = clock_now() + KILL_TIMEOUT;
    for (pid_t pid; (pid = children_kill(spared));) {
        if (clock_now() > deadline) {
            program_complain("process %d cannot be killed", pid);
            return;
        }
        struct timespec pause = timespec_from(2 * MILLISECOND);
        nanosleep(&pause, NULL);
    }
}
