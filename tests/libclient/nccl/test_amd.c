/* librccl on simulated AMD GPUs. */
#include "gpu/gpu.h"
#include "tests/libclient/nccl/fixture.h"

static void fp8_check(struct test_rank *self, const char *architecture, bool is_ocp)
{
    setenv("SIMULATED_HIP_ARCHITECTURE", architecture, 1);
    CHECK(gpu_driver_load(GPU_HIP, &(struct error){0}));
    fixture_connect(self);
    for (ncclDataType_t type = ncclFloat8e4m3; type <= ncclFloat8e5m2; type++) {
        ncclComm_t comm;
        CHECK_NCCL(ncclCommInitAll(&comm, 1, NULL));
        CHECK_NCCL(ncclAllGather(NULL, NULL, 0, type, comm, NULL));
        CHECK_NCCL(ncclAllReduce(NULL, NULL, 0, ncclFloat16, ncclSum, comm, NULL));
        CHECK_GIVES(ncclAllReduce(NULL, NULL, 0, type, ncclSum, comm, NULL),
                    is_ocp ? ncclSuccess : ncclInvalidArgument, is_ocp ? "" : "FNUZ");
        CHECK_NCCL(ncclCommAbort(comm));
    }
}

static void test_fnuz_is_refused(struct test_rank *self)
{
    fp8_check(self, "gfx942", false);
}

static void test_ocp_is_reduced(struct test_rank *self)
{
    fp8_check(self, "gfx950", true);
}

int main(int argc, char **argv)
{
    static const struct test tests[] = {
        {"fnuz-is-refused", test_fnuz_is_refused, "a", TEST_UNJOINED},
        {"ocp-is-reduced", test_ocp_is_reduced, "a", TEST_UNJOINED},
        {0},
    };
    return tests_main(tests, argc, argv);
}
