/* NCCL communicators for a test's ranks, and assertions on NCCL's results. */
#pragma once

#include "libclient/nccl/functions.h"
#include "tests/support/suite.h"

void check_result(const char *file, int line, const char *call, ncclResult_t result,
                  ncclResult_t expected, const char *words);

#define CHECK_NCCL(call) check_result(__FILE__, __LINE__, #call, call, ncclSuccess, "")

/* ncclGetLastError() must hold the words. */
#define CHECK_GIVES(call, expected, words)                                                         \
    check_result(__FILE__, __LINE__, #call, call, expected, words)

#define CONFIG(is_blocking)                                                                        \
    (&(ncclConfig_t){sizeof(ncclConfig_t), CONFIG_MAGIC, NCCL_VERSION_CODE, is_blocking})

/* Points the library at the rank's daemon. */
void fixture_connect(const struct test_rank *self);

/* Whether the library has a connection. The test's rank must have its own. */
bool fixture_is_connected(void);

/* The same on every rank. */
ncclUniqueId fixture_id(const struct test_rank *self);
ncclComm_t fixture_join(const struct test_rank *self);

/* Waits while it is in progress. */
ncclResult_t fixture_await(ncclComm_t comm);

/* The rank has this place in the communicator, which works. */
void fixture_check(ncclComm_t comm, int rank, int size);

extern const struct test operation_tests[], communicator_tests[];
