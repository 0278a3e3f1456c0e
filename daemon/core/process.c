#include "daemon/core/process.h"

#include "base/util.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

static const char zombie[] = "zombie";

const char *process_state(uint32_t pid)
{
    static const char key[] = "\nState:\t";
    char text[256];
    /* Unlike "stat", this file takes no lock that a hung process could hold. */
    snprintf(text, sizeof text, "/proc/%u/status", pid);
    CLEANUP(close_fd) int fd = open(text, O_RDONLY | O_CLOEXEC);
    ssize_t length = fd < 0 ? 0 : read(fd, text, sizeof text - 1);
    text[length > 0 ? length : 0] = '\0';
    const char *line = strstr(text, key);
    switch (line ? line[sizeof key - 1] : '\0') {
    case '\0':
        return NULL;
    case 'T':
        return "stopped";
    case 't':
        return "traced";
    case 'Z':
        return zombie;
    case 'D':
        return "uninterruptible";
    default:
        return "running";
    }
}

bool process_is_alive(uint32_t pid)
{
    return (pid_t)pid > 0 && (!kill((pid_t)pid, 0) || errno != ESRCH) &&
           process_state(pid) != zombie;
}
