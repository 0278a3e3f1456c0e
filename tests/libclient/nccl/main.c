/* libnccl on host memory, where a call is done when it returns. */
#include "tests/libclient/nccl/fixture.h"

int main(int argc, char **argv)
{
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    setenv("HIP_VISIBLE_DEVICES", "-1", 1);
    const struct test *const lists[] = {operation_tests, communicator_tests, grow_tests, NULL};
    return suite_main(&(struct suite){.lists = lists}, argc, argv);
}
