#include "base/cpu_quota.h"

#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

static char limited[PATH_MAX]; /* the cgroup's folder */

/* Returns the number after the key, in the file's first line that starts with that, or 0. */
static int64_t number_read(const char *folder, const char *name, const char *key)
{
    char path[PATH_MAX + 32], line[128];
    bool found = false;
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    while (file && !found && fgets(line, sizeof line, file))
        found = strncmp(line, key, strlen(key)) == 0;
    if (file)
        fclose(file);
    return found ? strtoll(line + strlen(key), NULL, 10) : 0;
}

static void ancestors_search(const char *mount, const char *path, const char *quota)
{
    snprintf(limited, sizeof limited, "%s%s", mount, path);
    while (strlen(limited) >= strlen(mount)) {
        if (number_read(limited, quota, "") > 0)
            return;
        *strrchr(limited, '/') = '\0';
    }
    *limited = '\0';
}

static void limited_find(void)
{
    char line[PATH_MAX / 2], path[sizeof line];
    FILE *file = fopen("/proc/self/cgroup", "re");
    while (file && !*limited && fgets(line, sizeof line, file)) {
        if (sscanf(line, "0::%[^\n]", path) == 1)
            ancestors_search("/sys/fs/cgroup", path, "cpu.max");
        else if ((strstr(line, ":cpu:") || strstr(line, ":cpu,")) &&
                 sscanf(line, "%*[^/]%[^\n]", path) == 1)
            ancestors_search("/sys/fs/cgroup/cpu", path, "cpu.cfs_quota_us");
    }
    if (file)
        fclose(file);
}

uint64_t cpu_quota_throttlings(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, limited_find);
    return *limited ? (uint64_t)number_read(limited, "cpu.stat", "nr_throttled ") : 0;
}
