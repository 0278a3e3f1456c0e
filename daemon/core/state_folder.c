#include "daemon/core/state_folder.h"

#include "daemon/core/service.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

static char paths[STATE_FOLDER_COUNT][PATH_MAX];
static bool is_own; /* and not systemd's */

static bool in_one_folder(const char *first, const char *second)
{
    size_t length = (size_t)(basename(first) - first);
    return basename(second) == second + length && !strncmp(first, second, length);
}

void state_folders_init(void)
{
    const struct config *config = &service.config;
    const char *runtime = service.activated ? getenv("RUNTIME_DIRECTORY") : NULL;
    const char *lasting = runtime ? getenv("STATE_DIRECTORY") : NULL;
    /* Containers are given the client socket's folder, so the other one is better. */
    bool apart = *config->admin_socket && !in_one_folder(config->socket, config->admin_socket);
    is_own = !runtime;
    snprintf(paths[STATE_UNTIL_REBOOT], PATH_MAX, runtime ? "%s" : "%s.state",
             runtime ? runtime : (apart ? config->admin_socket : config->socket));
    memcpy(paths[STATE_LASTING], paths[STATE_UNTIL_REBOOT], PATH_MAX);
    if (lasting)
        snprintf(paths[STATE_LASTING], PATH_MAX, "%s", lasting);
}

void state_folders_clear(void)
{
    if (is_own && !service.retired)
        rmdir(paths[STATE_LASTING]);
}

int state_folder_open(enum state_folder folder, bool create, struct error *err)
{
    const char *path = paths[folder];
    struct stat status;
    int fd = -1;
    if (!create || !is_own || !mkdir(path, 0700) || errno == EEXIST)
        fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC | (is_own ? O_NOFOLLOW : 0));
    if (fd < 0 || fstat(fd, &status))
        error_format(err, COLL_ERR_INVALID, "cannot use %s: %s", path, strerrordesc_np(errno));
    else if (status.st_uid != geteuid() || status.st_mode & (S_IWGRP | S_IWOTH))
        error_format(err, COLL_ERR_INVALID, "%s is not a folder of this user alone", path);
    else
        return fd;
    close_fd(&fd);
    return -1;
}

void state_folder_visit(enum state_folder folder, const char *prefix,
                        void (*visit)(int folder, const char *name, void *context), void *context)
{
    CLEANUP(close_fd) int fd = state_folder_open(folder, false, &(struct error){0});
    CLEANUP(free_pointer) struct dirent **entries = NULL;
    for (int left = fd < 0 ? 0 : scandirat(fd, ".", &entries, NULL, alphasort); left-- > 0;) {
        if (!strncmp(entries[left]->d_name, prefix, strlen(prefix)))
            visit(fd, entries[left]->d_name, context);
        free(entries[left]);
    }
}
