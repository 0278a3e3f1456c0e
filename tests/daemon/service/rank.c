/*
 * test-service-rank CALLS FILE: connects, says so, waits for the file to exist, and joins. It then
 * makes so many allreduces of 1 KiB, for each of which rank 1 is late, and one transfer.
 */
#include "base/util.h"

#include <collclient.h>
#include <stdio.h>

#define COUNT 256
#define LATE_BY_US 20000

static void must(coll_status status)
{
    if (!status)
        return;
    printf("%s: %s\n", coll_status_name(status), coll_last_error());
    exit(EXIT_FAILURE);
}

int main(int argc, char **argv)
{
    if (argc != 3)
        return EXIT_FAILURE;
    setlinebuf(stdout);
    coll_client *client;
    coll_comm *comm;
    must(coll_connect(NULL, &client));
    puts("running");
    while (access(argv[2], F_OK)) /* until the test's own time-out */
        usleep(2000);
    must(coll_comm_join_env(client, NULL, NULL, &comm));
    int rank = coll_comm_rank(comm);
    float input[COUNT] = {1}, output[COUNT] = {0};
    for (long calls = strtol(argv[1], NULL, 10); calls; calls--) {
        if (rank == 1)
            usleep(LATE_BY_US);
        must(coll_allreduce(comm, input, output, COUNT, COLL_FLOAT32, COLL_SUM, NULL));
    }
    must(rank ? coll_recv(comm, output, COUNT, COLL_FLOAT32, 0, NULL)
              : coll_send(comm, output, COUNT, COLL_FLOAT32, 1, NULL));
    printf("rank %d is %s\n", rank, output[0] == 2 ? "right" : "wrong");
    coll_disconnect(client);
    return EXIT_SUCCESS;
}
