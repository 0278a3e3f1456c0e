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

#define CONFIG_WITH(is_blocking, most_blocks)                                                      \
    (&(ncclConfig_t){sizeof(ncclConfig_t), CONFIG_MAGIC, NCCL_VERSION_CODE, is_blocking,           \
                     NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, .maxCTAs = (most_blocks)})
#define CONFIG(is_blocking) CONFIG_WITH(is_blocking, NCCL_CONFIG_UNDEF_INT)

/* Points the library at the rank's daemon. */
void fixture_connect(const struct test_rank *self);

/* Whether the library has a connection. The test's rank must have its own. */
bool fixture_is_connected(void);

/* The same on every rank. */
ncclUniqueId fixture_id(const struct test_rank *self);
ncclComm_t fixture_join(const struct test_rank *self);

/* The first `size` ranks join, and the others get NULL. */
ncclComm_t fixture_join_some(const struct test_rank *self, int size, ncclConfig_t *config);

/* The id that one rank makes for a grow, on every rank. */
ncclUniqueId fixture_grow_id(const struct test_rank *self, ncclComm_t comm, int maker);

/* Waits while it is in progress. */
ncclResult_t fixture_await(ncclComm_t comm);

/* The rank has this place in the communicator, which works. */
void fixture_check(ncclComm_t comm, int rank, int size);

extern const struct test operation_tests[], communicator_tests[], grow_tests[];
