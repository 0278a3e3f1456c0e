/*
 * Sums a vector over all ranks.
 *
 *     cc allreduce.c $(pkg-config --cflags --libs collclient) -o allreduce
 *     colld-run -n 4 -- ./allreduce
 *
 * srun, mpirun and torchrun start it just as well.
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
    coll_client *client;
    coll_comm *comm;
    check(coll_connect(NULL, &client));
    check(coll_comm_join_env(client, NULL, NULL, &comm));
    int rank = coll_comm_rank(comm), size = coll_comm_size(comm);

    float values[3] = {1, (float)rank, (float)(rank * rank)};
    check(coll_allreduce(comm, values, values, 3, COLL_FLOAT32, COLL_SUM, NULL));
    printf("rank %d of %d: %g %g %g\n", rank, size, values[0], values[1], values[2]);

    check(coll_comm_leave(comm));
    coll_disconnect(client);
    return EXIT_SUCCESS;
}
