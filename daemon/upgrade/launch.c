#include "daemon/upgrade/launch.h"

#include "daemon/upgrade/handover.h"

#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <sys/auxv.h>
#include <systemd/sd-daemon.h>

#define HANDOVER_FD 3

static char **arguments, **environment;
static size_t variable_count;

static bool sets(const char *assignment, const char *name)
{
    return !strncmp(assignment, name, strlen(name)) && assignment[strlen(name)] == '=';
}

void launch_remember(char **given)
{
    size_t count = 0;
    while (environ[count])
        count++;
    arguments = given;
    environment = calloc(count + 2, sizeof *environment);
    /* Without the pid, the watchdog is that of whichever process systemd takes for the main one. */
    bool is_watched = sd_watchdog_enabled(false, NULL) > 0;
    for (size_t i = 0; environment && i < count; i++)
        if (!sets(environ[i], HANDOVER_VARIABLE) &&
            !(is_watched && sets(environ[i], "WATCHDOG_PID")))
            environment[variable_count++] = environ[i];
}

/* The daemon never changes its folder, so a relative path stays right. */
const char *launch_path(void)
{
    return (const char *)getauxval(AT_EXECFN); // NOLINT(performance-no-int-to-ptr)
}

/* Unlike fork(), this holds up no other thread, and leaves pinned memory alone. */
int launch_beside(int handover, int output, pid_t *pid)
{
    if (!environment || !arguments)
        return ENOMEM;
    posix_spawn_file_actions_t files;
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    posix_spawn_file_actions_init(&files);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    environment[variable_count] = HANDOVER_VARIABLE "=3";
    /* Drivers and libfabric open descriptors that exec would keep. */
    int error = posix_spawn_file_actions_adddup2(&files, output, STDERR_FILENO) ||
                        posix_spawn_file_actions_adddup2(&files, handover, HANDOVER_FD) ||
                        posix_spawn_file_actions_addclosefrom_np(&files, HANDOVER_FD + 1)
                    ? ENOMEM
                    : posix_spawn(pid, launch_path(), &files, &attributes, arguments, environment);
    environment[variable_count] = NULL;
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return error;
}

void launch_in_place(void)
{
    execve(launch_path(), arguments, environment ? environment : environ);
}
