/* What the command-line tools share: error messages, options, and finding each other. */
#pragma once

#include "base/util.h"
#include <limits.h>

#define EXIT_USAGE 2

/* Writes "program: message" to stderr as one line, with control characters escaped. */
void program_complain(const char *format, ...) PRINTF_LIKE(1);

/* Complains and yields false. A macro, so that analysers see it. */
#define program_fail(...) (program_complain(__VA_ARGS__), false)

/* Parses an option's value, or complains. */
bool program_number(const char *option, const char *text, uint64_t least, uint64_t most,
                    uint64_t *value);

/* Explains why getopt_long() returned ':' or '?'. */
void program_refuse_option(int result, char *const *argv);

/* The path of the program beside this executable if there is one, else name, for execvp(). */
const char *program_locate(const char *name, char path[PATH_MAX]);
