#include "base/process.h"

#include "base/kernel_file.h"
#include "base/util.h"

#include <errno.h>
#include <signal.h>
#include <string.h>

static const char zombie[] = "zombie";

/* Empty if it cannot be seen. Unlike "stat", this file takes no lock that a hung process could
 * hold. */
static const char *status_find(char text[KERNEL_FILE_BYTES], uint32_t pid, const char *key)
{
    const char *line = strstr(kernel_file_read(text, "/proc/%u/status", pid), key);
    return line ? line + strlen(key) : "";
}

uint32_t process_parent(uint32_t pid)
{
    char text[KERNEL_FILE_BYTES];
    return (uint32_t)strtoul(status_find(text, pid, "\nPPid:\t"), NULL, 10);
}

const char *process_state(uint32_t pid)
{
    char text[KERNEL_FILE_BYTES];
    switch (*status_find(text, pid, "\nState:\t")) {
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
