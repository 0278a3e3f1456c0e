/*
 * Assertions for ranks. A failure prints the rank, its current case and the cause, and ends the
 * process, which fails the test.
 */
#pragma once

#include "base/util.h"
#include <collclient.h>

#define CASE_TEXT_SIZE 384
#define EXIT_SKIPPED 77

/* Names this process's rank, and the place where this thread's case is kept for others to read. */
void check_bind(int rank, char text[CASE_TEXT_SIZE]);

/* Says what this thread is about to try. */
void check_case(const char *format, ...) PRINTF_LIKE(1);

/* Skips the whole program. */
_Noreturn void check_skip(const char *reason);

_Noreturn void check_fail(const char *file, int line, const char *format, ...) PRINTF_LIKE(3);
void check_status(const char *file, int line, const char *call, coll_status status,
                  coll_status expected, const char *const *words);

#define FAIL(...) check_fail(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK_THAT(condition, ...) ((condition) ? (void)0 : FAIL(__VA_ARGS__))
#define CHECK(condition) CHECK_THAT(condition, "%s is false", #condition)
#define CHECK_OK(call) check_status(__FILE__, __LINE__, #call, call, COLL_OK, NULL)

/* coll_last_error() must hold each of the words. "a|b" stands for either. */
#define CHECK_FAILS(call, expected, ...)                                                           \
    check_status(__FILE__, __LINE__, #call, call, expected,                                        \
                 (const char *const[]){__VA_ARGS__, NULL})

/* Polls a condition that another process is about to make true. */
#define EVENTUALLY_WITHIN (10 * SECOND)
#define CHECK_EVENTUALLY(condition)                                                                \
    for (uint64_t deadline_ = clock_now() + EVENTUALLY_WITHIN; !(condition); usleep(500))          \
    CHECK_THAT(clock_now() < deadline_, "%s did not come true", #condition)
