/* Lets a rank run colld-ctl, as an operator would. For one thread at a time. */
#pragma once

#include "tests/support/check.h"
#include "tests/support/daemon.h"

#define LIST(...) ((const char *const[]){__VA_ARGS__, NULL})
#define DOCTOR LIST("doctor", "--watch", "100ms")

/* What the last command printed. */
extern char ctl_output[];

/* Returns the exit status. */
int ctl_run(const struct daemon *daemon, const char *const *arguments);

bool ctl_said(const char *const *words);

/* The other ranks may not have got there yet, so it tries again until all the words are said. */
void ctl_expect(const struct daemon *daemon, const char *const *arguments,
                const char *const *words);
