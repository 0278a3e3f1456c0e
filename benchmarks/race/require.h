/* A rank that cannot go on says why and ends. benchmarks/compare then starts new ranks. */
#pragma once

#include "base/program.h"

/* No exit handlers run: a library's may wait for a stream that will never move. */
#define REQUIRE(condition, ...)                                                                    \
    ((condition) ? (void)0 : (program_complain(__VA_ARGS__), _exit(EXIT_FAILURE)))
