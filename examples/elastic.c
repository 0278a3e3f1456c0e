/*
 * Keeps reducing while its ranks are killed and replaced. With a daemon running:
 *
 *     for rank in 0 1 2; do ./elastic job 3 $rank & done
 *     kill -9 $!
 *     ./elastic job &          # a spare, which takes the place of rank 2
 */
#include <collclient.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void check(coll_status status)
{
    if (status != COLL_OK) {
        fprintf(stderr, "%s\n", coll_last_error());
        exit(EXIT_FAILURE);
    }
}

/* Returns when a call has failed. A real job would get all its state from a rank that has it. */
static void work(coll_comm *comm, long *step)
{
    long latest; /* not in place, since a call that fails poisons its output */
    if (coll_allreduce(comm, step, &latest, 1, COLL_INT64, COLL_MAX, NULL) != COLL_OK)
        return;
    *step = latest;
    printf("rank %d goes on from step %ld\n", coll_comm_rank(comm), *step);
    fflush(stdout);
    for (float value = 1; !coll_allreduce(comm, &value, &value, 1, COLL_FLOAT32, COLL_AVG, NULL);
         ++*step)
        usleep(10000);
}

int main(int argc, char **argv)
{
    if (argc != 2 && argc != 4) {
        fprintf(stderr, "usage: %s NAME [SIZE RANK]\n", argv[0]);
        return EXIT_FAILURE;
    }
    const char *name = argv[1];
    coll_client *client;
    coll_comm *comm;
    check(coll_connect(NULL, &client));
    if (argc == 2)
        check(coll_comm_join_spare(client, name, NULL, &comm));
    else
        check(coll_comm_join(client, name, (int)strtol(argv[3], NULL, 10),
                             (int)strtol(argv[2], NULL, 10), NULL, &comm));
    for (long step = 0;;) {
        work(comm, &step);
        fprintf(stderr, "%s\n", coll_last_error());
        check(coll_comm_repair(comm, name, NULL));
    }
}
