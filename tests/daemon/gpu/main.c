#include "tests/daemon/gpu/observed.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

struct daemon observed;
static char log_path[PATH_MAX];

static _Noreturn void observed_exec(const char *setting)
{
    char path[PATH_MAX];
    setenv("SIMULATED_LOG", log_path, 1);
    dup2(open(log_path, O_WRONLY | O_CREAT | O_TRUNC | O_APPEND | O_CLOEXEC, 0600), STDERR_FILENO);
    execl(process_locate(path, "bin/colld"), "colld", "--socket", observed.socket,
          setting ? "--set" : NULL, setting, NULL);
    _exit(EXIT_FAILURE);
}

/* Each has a socket of its own, or it would show the history that the last one stored. */
void observed_start(struct test_rank *self, const char *setting)
{
    snprintf(observed.socket, sizeof observed.socket, "%s/observed-%u.sock", world->folder,
             world->serial);
    snprintf(log_path, sizeof log_path, "%s/observed.log", world->folder);
    if (is_last(self)) {
        if (!(observed.pid = process_fork()))
            observed_exec(setting);
        CHECK_EVENTUALLY(daemon_communicators(&observed) == 0);
    }
    rank_meet(self);
    coll_disconnect(self->client);
    CHECK_OK(coll_connect(observed.socket, &self->client));
}

void observed_stop(struct test_rank *self)
{
    rank_leave(self);
    rank_meet(self);
    CHECK(daemon_stop(&observed));
    if (is_last(self))
        unlink(log_path);
}

int observed_lines(const char *text)
{
    FILE *log = fopen(log_path, "re");
    char line[1024];
    int count = 0;
    CHECK(log);
    while (fgets(line, sizeof line, log))
        count += strstr(line, text) != NULL;
    fclose(log);
    return count;
}

int main(int argc, char **argv)
{
    const struct test *const lists[] = {context_tests, watching_tests, NULL};
    return suite_main(&(struct suite){lists, device_open, false}, argc, argv);
}
