/*
 * test-ctl-rank COUNT [FAULT]: a rank of a job that forms pairs, called "tensor_parallel", and then
 * reduces so many floats within its pair and among all ranks, until the file "stop" exists. With a
 * fault it is "slow" in each step, or "sleeps" or "spins" in the third until the file "go" exists.
 */
#include "base/util.h"

#include <collclient.h>
#include <stdio.h>
#include <string.h>

static void must(coll_status status)
{
    if (!status)
        return;
    printf("%s: %s\n", coll_status_name(status), coll_last_error());
    exit(EXIT_FAILURE);
}

__attribute__((noinline)) static void load_batch(const char *fault, int step)
{
    if (!strcmp(fault, "slow"))
        usleep(20000);
    while (step == 2 && !strcmp(fault, "sleeps") && access("go", F_OK))
        usleep(20000);
    while (step == 2 && !strcmp(fault, "spins") && access("go", F_OK))
        for (volatile int i = 0; i < 1000000; i++)
            continue;
    __asm__ volatile(""); /* A tail call would leave no frame. */
}

int main(int argc, char **argv)
{
    setlinebuf(stdout);
    coll_client *client;
    coll_comm *world, *pair;
    coll_comm_options options = {.size = sizeof options, .description = "tensor_parallel"};
    must(coll_connect(NULL, &client));
    must(coll_comm_join_env(client, NULL, NULL, &world));
    must(coll_comm_split(world, coll_comm_rank(world) / 2, 0, &options, &pair));
    puts("running");
    size_t count = strtoul(argv[1], NULL, 10);
    CLEANUP(free_pointer) float *data = calloc(count, sizeof *data);
    for (int step = 0; data && !*data; step++) {
        usleep(2000);
        load_batch(argc > 2 ? argv[2] : "", step);
        *data = (float)!access("stop", F_OK);
        must(coll_allreduce(pair, data, data, 1, COLL_FLOAT32, COLL_MAX, NULL));
        must(coll_allreduce(world, data, data, count, COLL_FLOAT32, COLL_MAX, NULL));
    }
    puts("its end is right");
    coll_disconnect(client);
    return EXIT_SUCCESS;
}
