/*
 * Runs shell commands as a user would: in a fresh folder, with colld's programs on PATH. TMPDIR is
 * ./tmp, and COLLD_SOCKET is ./colld.sock, where nothing listens unless the command starts it.
 * `await FILE` waits until FILE is not empty.
 */
#pragma once

#include "base/util.h"
#include <setjmp.h>
#include <stdarg.h>
#include <sys/types.h>

#include <cmocka.h>

struct shell {
    char folder[32];
    pid_t pid; /* it leads a process group */
    int status;
    char out[1 << 16], err[1 << 16];
};

int shell_setup(void **state);
int shell_teardown(void **state);
#define shell_test(function) cmocka_unit_test_setup_teardown(function, shell_setup, shell_teardown)

void shell_start(struct shell *shell, const char *script);
void shell_await_file(const struct shell *shell, const char *name);

/*
 * Waits for the command, and asserts its status and that it leaves no process and no temporary
 * file. If it was killed, what it started has some time to follow.
 */
void shell_finish(struct shell *shell, int status);

/* Starts and finishes. */
void shell_run(struct shell *shell, int status, const char *format, ...) PRINTF_LIKE(3);

void assert_contains(const char *text, const char *part);
