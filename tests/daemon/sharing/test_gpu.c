/* The GPU as something that jobs share. These run on the simulated driver, which can break one. */
#include "gpu/gpu.h"
#include "tests/daemon/sharing/limited.h"
#include "tests/support/trial.h"

#define COUNT 1000

static const struct gpu_driver *driver;

static void gpu_open(UNUSED int rank)
{
    static struct gpu_scope scope;
    struct error err;
    CHECK_THAT((driver = gpu_driver_load(GPU_CUDA, &err)), "%s", err.text);
    CHECK(!driver->enter(0, &scope));
}

static coll_status reduce_on_gpu(struct test_rank *self)
{
    int32_t *values, own[COUNT];
    for (int i = 0; i < COUNT; i++)
        own[i] = i + self->rank;
    CHECK_OK(coll_mem_alloc(self->client, sizeof own, 0, (void **)&values));
    CHECK(!driver->stream_copy(NULL, values, own, sizeof own) && !driver->stream_synchronize(NULL));
    coll_status status =
        coll_allreduce(self->comm, values, values, COUNT, COLL_INT32, COLL_SUM, NULL);
    if (status)
        return status;
    CHECK(!driver->stream_copy(NULL, own, values, sizeof own) && !driver->stream_synchronize(NULL));
    for (int i = 0; i < COUNT; i++)
        CHECK(own[i] == 2 * i + 1);
    return COLL_OK;
}

/* -1 if the daemon does not answer. */
static int failed_gpus(const struct daemon *daemon)
{
    json_auto_t *status = daemon_status(daemon);
    const json_t *gpu = json_array_get(json_object_get(status, "gpus"), 0);
    return status ? json_is_true(json_object_get(gpu, "failed")) : -1;
}

static void test_sticky_error(struct test_rank *self)
{
    const struct recipe on_host = {ALLREDUCE, COLL_FLOAT32, .count = 100000};
    const struct daemon *daemon = rank_daemon(self);
    struct test_rank bystander =
        rank_join_another(self, "bystander", &(coll_comm_options){.device = COLL_HOST});
    CHECK_FAILS(reduce_on_gpu(self), COLL_ERR_DEVICE, "GPU-", "ILLEGAL_ADDRESS");
    rank_leave(self);
    for (uint64_t end = clock_now() + 300 * MILLISECOND; clock_now() < end; usleep(10000))
        CHECK(failed_gpus(daemon) == 1);
    trial_run(&bystander, &on_host);

    check_case("a new job, which has to stage through the host");
    struct test_rank newcomer = *self;
    CHECK_OK(coll_connect(daemon->socket, &newcomer.client));
    CHECK_OK(rank_join(&newcomer, "newcomer", NULL));
    CHECK_OK(reduce_on_gpu(&newcomer));
    coll_disconnect(newcomer.client);

    check_case("the restart");
    rank_meet(self);
    coll_disconnect(self->client);
    for (uint64_t deadline = clock_now() + EVENTUALLY_WITHIN; !self->rank && failed_gpus(daemon);
         usleep(150 * 1000))
        CHECK(clock_now() < deadline);
    rank_meet(self);
    rank_connect(self, self->rank);
    CHECK_OK(rank_join(self, "afterwards", NULL));
    trial_run(self, &on_host);
}

/* A call makes the daemon import it. The daemon's kernels would trap, so this one copies nothing.
 */
static void *allocate_and_use(coll_client *client, coll_comm *comm)
{
    void *memory;
    CHECK_OK(coll_mem_alloc(client, 8 * MIB, 0, &memory));
    CHECK_OK(coll_broadcast(comm, memory, memory, 1, COLL_INT32, 0, NULL));
    return memory;
}

/* Memory past the quota is not imported, so the library stages it. */
static void test_quota(UNUSED struct test_rank *self)
{
    struct daemon daemon;
    coll_client *client;
    coll_comm *comm;
    limited_start(&daemon, "user_gpu_memory=15M");
    CHECK_OK(coll_connect(daemon.socket, &client));
    CHECK_OK(coll_comm_join(client, "alone", 0, 1, NULL, &comm));
    for (int round = 0; round < 3; round++) {
        void *memory = allocate_and_use(client, comm);
        CHECK(daemon_memory(&daemon, "gpu_bytes") >= (int64_t)(8 * MIB));
        CHECK_OK(coll_mem_free(client, memory));
        CHECK(daemon_memory(&daemon, "gpu_bytes") < (int64_t)(8 * MIB));
    }
    allocate_and_use(client, comm);
    allocate_and_use(client, comm);
    CHECK(daemon_memory(&daemon, "gpu_bytes") / (int64_t)MIB == 8 + 4);
    coll_disconnect(client);
    CHECK(daemon_stop(&daemon));
}

static const struct test tests[] = {
    {"quota", test_quota, "A", TEST_UNJOINED},
    {"sticky-error", test_sticky_error, "AA", 0},
    {0},
};

int main(int argc, char **argv)
{
    setenv("COLLD_TEST_DAEMON_ENV", "SIMULATED_DEFECT=trap", 1);
    return suite_main(&(struct suite){(const struct test *const[]){tests, NULL}, gpu_open, false},
                      argc, argv);
}
