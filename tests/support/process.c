#include "tests/support/process.h"

#include "base/text.h"
#include "tests/support/check.h"

#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>

pid_t process_fork(void)
{
    pid_t parent = getpid();
    fflush(stdout);
    pid_t pid = fork();
    if (pid < 0) {
        perror("fork");
        abort();
    }
    if (pid)
        return pid;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent)
        _exit(EXIT_FAILURE);
    signal(SIGINT, SIG_DFL);
    signal(SIGTERM, SIG_DFL);
    return 0;
}

int process_wait(pid_t pid, uint64_t timeout)
{
    for (uint64_t deadline = clock_now() + timeout;; usleep(500)) {
        int status;
        if (waitpid(pid, &status, WNOHANG) == pid)
            return status;
        if (clock_now() >= deadline)
            return PROCESS_RUNNING;
    }
}

void process_kill(pid_t pid)
{
    kill(pid, SIGKILL);
    process_wait(pid, 10 * SECOND);
}

const char *process_fate(int status)
{
    static char text[64];
    if (status == PROCESS_RUNNING)
        return "did not end";
    if (WIFSIGNALED(status))
        snprintf(text, sizeof text, "was killed by signal %d", WTERMSIG(status));
    else
        snprintf(text, sizeof text, "exited with %d", WEXITSTATUS(status));
    return text;
}

const char *process_locate(char path[PATH_MAX], const char *name)
{
    ssize_t length = readlink("/proc/self/exe", path, PATH_MAX - 1);
    path[length > 0 ? length : 0] = '\0';
    char *slash = strrchr(path, '/');
    *(slash ? slash + 1 : path) = '\0';
    text_append(path, PATH_MAX, "../%s", name);
    return path;
}

static void close_folder(DIR **folder)
{
    if (*folder)
        closedir(*folder);
}

static const char *proc_path(char path[PATH_MAX], pid_t pid, const char *name)
{
    snprintf(path, PATH_MAX, "/proc/%d/%s", pid, name);
    return path;
}

int64_t process_figure(pid_t pid, const char *key)
{
    char line[PATH_MAX];
    FILE *file = fopen(proc_path(line, pid, "status"), "re");
    if (!file)
        return -1;
    int64_t figure = -1;
    size_t length = strlen(key);
    while (fgets(line, sizeof line, file))
        if (strncmp(line, key, length) == 0 && line[length] == ':')
            figure = strtoll(line + length + 1, NULL, 10);
    fclose(file);
    return figure;
}

int64_t process_context_switches(pid_t pid)
{
    char path[PATH_MAX];
    CLEANUP(close_folder) DIR *tasks = opendir(proc_path(path, pid, "task"));
    int64_t total = 0;
    for (struct dirent *entry; tasks && (entry = readdir(tasks));) {
        pid_t thread = (pid_t)strtol(entry->d_name, NULL, 10);
        if (thread > 0)
            total += process_figure(thread, "voluntary_ctxt_switches") +
                     process_figure(thread, "nonvoluntary_ctxt_switches");
    }
    return total;
}

uint64_t process_cpu_time(pid_t pid)
{
    clockid_t clock;
    struct timespec used;
    if (clock_getcpuclockid(pid, &clock) || clock_gettime(clock, &used))
        return 0;
    return (uint64_t)used.tv_sec * SECOND + (uint64_t)used.tv_nsec;
}

int process_count_fds(pid_t pid, const char *text)
{
    char path[PATH_MAX];
    CLEANUP(close_folder) DIR *fds = opendir(proc_path(path, pid, "fd"));
    int folder = fds ? dirfd(fds) : -1;
    int count = 0;
    for (struct dirent *entry; folder >= 0 && (entry = readdir(fds));) {
        ssize_t length = readlinkat(folder, entry->d_name, path, sizeof path);
        count += length > 0 && memmem(path, (size_t)length, text, strlen(text));
    }
    return count;
}

int process_count_mappings(pid_t pid, const char *text)
{
    char line[PATH_MAX];
    FILE *file = fopen(proc_path(line, pid, "maps"), "re");
    if (!file)
        return -1;
    int count = 0;
    while (fgets(line, sizeof line, file))
        count += strstr(line, text) != NULL;
    fclose(file);
    return count;
}

bool process_is_stopped(pid_t pid)
{
    char path[32], line[256] = "";
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    FILE *file = fopen(path, "re");
    bool stopped = file && fgets(line, sizeof line, file) && strstr(line, ") T ");
    if (file)
        fclose(file);
    return stopped;
}

/* Each of its threads stops only once it runs. */
void process_stop(pid_t pid)
{
    CHECK(kill(pid, SIGSTOP) == 0);
    CHECK_EVENTUALLY(process_is_stopped(pid));
    usleep(30 * 1000);
}
