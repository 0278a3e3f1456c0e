#include "base/cpu_quota.h"

#include "base/kernel_file.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

static char limited[KERNEL_FILE_BYTES + 32]; /* the cgroup's folder */

static void ancestors_search(const char *mount, const char *path, const char *quota)
{
    char text[KERNEL_FILE_BYTES];
    snprintf(limited, sizeof limited, "%s%s", mount, path);
    while (strlen(limited) >= strlen(mount)) {
        if (strtoll(kernel_file_read(text, "%s/%s", limited, quota), NULL, 10) > 0)
            return;
        *strrchr(limited, '/') = '\0';
    }
    *limited = '\0';
}

static void limited_find(void)
{
    char text[KERNEL_FILE_BYTES], *rest = kernel_file_read(text, "/proc/self/cgroup");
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
    char text[KERNEL_FILE_BYTES];
    pthread_once(&once, limited_find);
    const char *line =
        *limited ? strstr(kernel_file_read(text, "%s/cpu.stat", limited), key) : NULL;
    return line ? strtoull(line + strlen(key), NULL, 10) : 0;
}
