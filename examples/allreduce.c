/*
 * Sums a vector over all ranks.
 *
 *     cc allreduce.c $(pkg-config --cflags --libs collclient) -o allreduce
 *     colld-run -n 4 -- ./allreduce
 */
#include <collclient.h>
#include <stdio.h>
#include <stdlib.h>

static void check(coll_status status)
{
    if (status != COLL_OK) {
        fprintf(stderr, "%s\n", coll_last_error());
        exit(EXIT_FAILURE);
    }
}

int main(void)
{
    const char *job = getenv("COLL_JOB");
    const char *rank_text = getenv("COLL_RANK"), *size_text = getenv("COLL_SIZE");
    if (!job || !rank_text || !size_text) {
        fprintf(stderr, "start this program with colld-run\n");
        return EXIT_FAILURE;
    }
    int rank = (int)strtol(rank_text, NULL, 10), size = (int)strtol(size_text, NULL, 10);

    coll_client *client;
    coll_comm *comm;
    check(coll_connect(NULL, &client));
    check(coll_comm_join(client, job, rank, size, NULL, &comm));

    float values[3] = {1, (float)rank, (float)(rank * rank)};
    check(coll_allreduce(comm, values, values, 3, COLL_FLOAT32, COLL_SUM, NULL));
    printf("rank %d of %d: %g %g %g\n", rank, size, values[0], values[1], values[2]);

    check(coll_comm_leave(comm));
    coll_disconnect(client);
    return EXIT_SUCCESS;
}
