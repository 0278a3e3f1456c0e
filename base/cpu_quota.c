#include "base/cpu_quota.h"

#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#define TEXT_BYTES 2048

static char limited[TEXT_BYTES + 32]; /* the cgroup's folder */

/* Gives an empty text if there is no such file. Not stdio, since a call's wait allocates nothing.
 */
static char *text_read(const char *folder, const char *name, char text[TEXT_BYTES])
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    CLEANUP(close_fd) int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t bytes = fd < 0 ? 0 : read(fd, text, TEXT_BYTES - 1);
    text[bytes < 0 ? 0 : bytes] = '\0';
    return text;
}

static void ancestors_search(const char *mount, const char *path, const char *quota)
{
    char text[TEXT_BYTES];
    snprintf(limited, sizeof limited, "%s%s", mount, path);
    while (strlen(limited) >= strlen(mount)) {
        if (strtoll(text_read(limited, quota, text), NULL, 10) > 0)
            return;
        *strrchr(limited, '/') = '\0';
    }
    *limited = '\0';
}

static void limited_find(void)
{
    char text[TEXT_BYTES], *rest = text_read("/proc/self", "cgroup", text);
    for (char *line; !*limited && (line = strsep(&rest, "\n")) && strchr(line, '/');) {
        if (strncmp(line, "0::", 3) == 0)
            ancestors_search("/sys/fs/cgroup", strchr(line, '/'), "cpu.max");
        else if (strstr(line, ":cpu:") || strstr(line, ":cpu,") || strstr(line, ",cpu:"))
            ancestors_search("/sys/fs/cgroup/cpu", strchr(line, '/'), "cpu.cfs_quota_us");
    }
}

uint64_t cpu_quota_throttlings(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    static const char key[] = "nr_throttled ";
    char text[TEXT_BYTES];
    pthread_once(&once, limited_find);
    const char *line = *limited ? strstr(text_read(limited, "cpu.stat", text), key) : NULL;
    return line ? strtoull(line + strlen(key), NULL, 10) : 0;
}
