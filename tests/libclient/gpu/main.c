/*
 * All GPU tests are one program whose rank processes serve every test, since a context takes half a
 * second to open. Those that kill processes come last.
 */
#include "tests/libclient/gpu/device.h"

int main(int argc, char **argv)
{
    const struct test *const lists[] = {
        collective_tests, memory_tests,       stream_tests,    overlap_tests,
        queue_tests,      graph_tests,        kernel_tests,    kernel_wait_tests,
        crowd_tests,      small_remote_tests, zero_copy_tests, experts_tests,
        repair_tests,     reattach_tests,     fault_tests,     NULL};
    return suite_main(&(struct suite){lists, device_open, .keeps_ranks = true}, argc, argv);
}
