/* Plays the service manager, and halts the engine's thread alone, as a hanging driver would. */
#include "base/util.h"

#include <dirent.h>
#include <poll.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

#include <cmocka.h>

#define WATCHDOG_USEC "40000"
#define TIMEOUT_MS 30000
#define SILENCE_MS 200

static char folder[] = "/tmp/colld-watchdog.XXXXXX";
static struct sockaddr_un address = {.sun_family = AF_UNIX};
static int notify;
static pid_t colld;

static bool hears(const char *text, int milliseconds)
{
    uint64_t deadline = clock_now() + (uint64_t)milliseconds * MILLISECOND;
    while (clock_now() < deadline) {
        char message[256] = "";
        if (poll(&(struct pollfd){.fd = notify, .events = POLLIN}, 1, 10) > 0 &&
            recv(notify, message, sizeof message - 1, 0) > 0 && strstr(message, text))
            return true;
    }
    return false;
}

static pid_t thread_named(const char *wanted)
{
    char path[320];
    snprintf(path, sizeof path, "/proc/%d/task", colld);
    DIR *threads = opendir(path);
    pid_t found = 0;
    for (struct dirent *entry; threads && (entry = readdir(threads));) {
        char name[32] = "";
        snprintf(path, sizeof path, "/proc/%d/task/%s/comm", colld, entry->d_name);
        FILE *file = fopen(path, "re");
        if (file && fgets(name, sizeof name, file) && !strcmp(name, wanted))
            found = (pid_t)strtol(entry->d_name, NULL, 10);
        if (file)
            fclose(file);
    }
    if (threads)
        closedir(threads);
    return found;
}

static int daemon_start(UNUSED void **state)
{
    assert_non_null(mkdtemp(folder));
    assert_int_equal(chdir(folder), 0);
    snprintf(address.sun_path, sizeof address.sun_path, "%s/notify", folder);
    notify = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (notify < 0 || bind(notify, (struct sockaddr *)&address, sizeof address))
        return -1;
    colld = fork();
    if (colld)
        return colld < 0;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setenv("NOTIFY_SOCKET", address.sun_path, 1);
    setenv("WATCHDOG_USEC", WATCHDOG_USEC, 1);
    unsetenv("WATCHDOG_PID");
    execl(COLLD_PATH, "colld", "--socket", "colld.sock", NULL);
    _exit(EXIT_FAILURE);
}

/* Further signals must not cut the stop short. */
static int daemon_stop(UNUSED void **state)
{
    int status = -1;
    close(notify);
    uint64_t deadline = clock_now() + TIMEOUT_MS * MILLISECOND;
    while (!waitpid(colld, &status, WNOHANG)) {
        kill(colld, clock_now() < deadline ? SIGTERM : SIGKILL);
        usleep(50);
    }
    return status || unlink(address.sun_path) || rmdir(folder);
}

static void the_watchdog_starves_while_the_engine_hangs(UNUSED void **state)
{
    assert_true(hears("STATUS=Serving: 0 communicators", TIMEOUT_MS));
    for (int i = 0; i < 3; i++)
        assert_true(hears("WATCHDOG=1", TIMEOUT_MS));
    pid_t engine = thread_named("colld-engine\n");
    assert_true(engine > 0);
    if (ptrace(PTRACE_SEIZE, engine, NULL, NULL))
        skip();
    assert_int_equal(ptrace(PTRACE_INTERRUPT, engine, NULL, NULL), 0);
    assert_int_equal(waitpid(engine, NULL, __WALL), engine);
    int fed = 0; /* A few may have been on their way. */
    while (fed < 30 && hears("WATCHDOG=1", SILENCE_MS))
        fed++;
    assert_int_equal(ptrace(PTRACE_DETACH, engine, NULL, NULL), 0);
    assert_true(fed < 30);
    assert_true(hears("WATCHDOG=1", TIMEOUT_MS));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(the_watchdog_starves_while_the_engine_hangs, daemon_start,
                                        daemon_stop),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
