#include "tests/libclient/nccl/fixture.h"

#include <glob.h>
#include <stdio.h>
#include <string.h>

void check_result(const char *file, int line, const char *call, ncclResult_t result,
                  ncclResult_t expected, const char *words)
{
    if (result != expected || !strstr(ncclGetLastError(NULL), words))
        check_fail(file, line, "%s gave %d and \"%s\", not %d and \"%s\"", call, result,
                   ncclGetLastError(NULL), expected, words);
}

void fixture_connect(const struct test_rank *self)
{
    setenv("COLLD_SOCKET", rank_daemon(self)->socket, 1);
}

/* Each client has one thread. */
bool fixture_is_connected(void)
{
    glob_t threads;
    int clients = 0;
    CHECK(!glob("/proc/self/task/*/comm", 0, NULL, &threads));
    for (size_t i = 0; i < threads.gl_pathc; i++) {
        char name[32];
        FILE *file = fopen(threads.gl_pathv[i], "re");
        if (!file)
            continue;
        clients += fgets(name, sizeof name, file) && !strcmp(name, "collclient\n");
        fclose(file);
    }
    globfree(&threads);
    return clients > 1;
}

ncclUniqueId fixture_id(const struct test_rank *self)
{
    ncclUniqueId id;
    fixture_connect(self);
    if (!self->rank)
        CHECK_NCCL(ncclGetUniqueId(&id));
    CHECK_OK(coll_broadcast(self->comm, &id, &id, sizeof id, COLL_UINT8, 0, NULL));
    return id;
}

ncclComm_t fixture_join(const struct test_rank *self)
{
    return fixture_join_some(self, self->size, NULL);
}

ncclComm_t fixture_join_some(const struct test_rank *self, int size, ncclConfig_t *config)
{
    ncclComm_t comm = NULL;
    ncclUniqueId id = fixture_id(self);
    if (self->rank < size)
        CHECK_NCCL(ncclCommInitRankConfig(&comm, size, id, self->rank, config));
    return comm;
}

ncclUniqueId fixture_grow_id(const struct test_rank *self, ncclComm_t comm, int maker)
{
    ncclUniqueId id;
    if (self->rank == maker)
        CHECK_NCCL(ncclCommGetUniqueId(comm, &id));
    CHECK_OK(coll_broadcast(self->comm, &id, &id, sizeof id, COLL_UINT8, maker, NULL));
    return id;
}

ncclResult_t fixture_await(ncclComm_t comm)
{
    ncclResult_t state;
    CHECK_EVENTUALLY(!ncclCommGetAsyncError(comm, &state) && state != ncclInProgress);
    return state;
}

void fixture_check(ncclComm_t comm, int rank, int size)
{
    int own, count, ranks[MAX_COMM_SIZE];
    CHECK_NCCL(ncclCommUserRank(comm, &own));
    CHECK_NCCL(ncclCommCount(comm, &count));
    CHECK_THAT(own == rank && count == size, "rank %d of %d, not %d of %d", own, count, rank, size);
    memset(ranks, -1, sizeof ranks);
    CHECK_NCCL(ncclAllGather(&own, ranks, 1, ncclInt32, comm, NULL));
    for (int other = 0; other < size; other++)
        CHECK(ranks[other] == other);
}
