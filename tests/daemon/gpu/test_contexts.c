/* When the daemon opens and closes GPUs, and how it copies between them. */
#include "tests/daemon/gpu/observed.h"

#include <collclient_private.h>

static size_t gpus_shown(void)
{
    json_auto_t *status = daemon_status(&observed);
    CHECK(status);
    return json_array_size(json_object_get(status, "gpus"));
}

static void run_on(struct test_rank *self, enum operation operation, const struct memory *memory)
{
    trial_run(self, &(struct recipe){operation, COLL_INT32, .count = 20000, .root = 1,
                                     .memory = {memory, memory}});
}

/* Sends and receives are on streams, since the daemon copies between two that hosts drive. */
static const struct palette on_streams = {
    MEMORIES(&memory_device, &memory_shared_gpu, &memory_pooled, &memory_mapped),
    MODES(&mode_stream)};

static void test_kernels_need_no_context(struct test_rank *self)
{
    const size_t bytes[] = {100, 30 * KIB};
    observed_start(self, NULL);
    CHECK_OK(rank_join(self, "kernels", NULL));
    sweep_operations(self, &on_streams, bytes, ARRAY_SIZE(bytes));
    run_on(self, ALLREDUCE, &memory_shared_gpu);
    CHECK(observed_lines("opens GPU") == 0);
    observed_stop(self);
}

/* The job on the host would go on using the scratch memory that a GPU's context has pinned. */
static void test_idle_gpus_close(struct test_rank *self)
{
    observed_start(self, "gpu_idle_timeout=100ms");
    CHECK_OK(rank_join(self, "now and then", NULL));
    struct test_rank on_host =
        rank_join_another(self, "host", &(coll_comm_options){.device = COLL_HOST});
    for (int round = 0; round < 2; round++) {
        struct trial trial;
        int copies = observed_lines("with peer access");
        trial_prepare(&trial, self,
                      &(struct recipe){ALLREDUCE, COLL_INT32, .count = 20000,
                                       .memory = {&memory_shared_gpu, &memory_shared_gpu}});
        CHECK_OK(trial_start(&trial));
        run_on(self, SHIFT, &memory_shared_gpu);
        CHECK(gpus_shown() == 2 && observed_lines("opens GPU") == 2 * round + 2);
        CHECK(observed_lines("with peer access") > copies);
        rank_meet(self);
        trial_finish(&trial);
        uint64_t deadline = clock_now() + 2 * EVENTUALLY_WITHIN;
        for (int32_t open = 1; open; usleep(20000)) {
            CHECK(clock_now() < deadline);
            run_on(&on_host, ALLREDUCE, &memory_heap);
            open = (int32_t)gpus_shown();
            CHECK_OK(coll_allreduce(on_host.comm, &open, &open, 1, COLL_INT32, COLL_MAX, NULL));
        }
        CHECK(observed_lines("closes GPU") == 2 * round + 2);
    }
    CHECK(observed_lines("without peer access") == 0);
    observed_stop(self);
}

static void exchange_all(struct test_rank *self)
{
    for (enum operation operation = 0; operation < OPERATION_COUNT; operation++)
        run_on(self, operation, &memory_device);
    rank_meet(self);
}

/* One rank's wish is enough, and holds after another job has had peer access enabled. */
static void test_peer_access(struct test_rank *self)
{
    observed_start(self, NULL);
    CHECK_OK(rank_join(self, "linked", NULL));
    struct test_rank wary = rank_join_another(
        self, "wary", &(coll_comm_options){.flags = self->rank == 1 ? COMM_NO_PEER_ACCESS : 0});
    exchange_all(&wary);
    CHECK(observed_lines("copies between") == 0);
    rank_meet(self);
    exchange_all(self);
    int copies = observed_lines("copies between");
    CHECK(copies > 0 && observed_lines("with peer access") == copies);
    exchange_all(&wary);
    CHECK(observed_lines("copies between") == copies);
    observed_stop(self);
}

static void test_no_links(struct test_rank *self)
{
    setenv("SIMULATED_PEER_ACCESS", "0", 1); /* for the daemon */
    observed_start(self, NULL);
    CHECK_OK(rank_join(self, "unlinked", NULL));
    exchange_all(self);
    CHECK(observed_lines("without peer access") > 0 && observed_lines("with peer access") == 0);
    observed_stop(self);
}

const struct test context_tests[] = {
    {"kernels-need-no-context", test_kernels_need_no_context, "aaa", TEST_UNJOINED},
    {"idle-gpus-close", test_idle_gpus_close, "AA", TEST_UNJOINED},
    {"peer-access", test_peer_access, "AAA", TEST_UNJOINED},
    {"no-links", test_no_links, "AA", TEST_UNJOINED},
    {0},
};
