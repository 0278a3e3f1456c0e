/*
 * Keeps reducing while its ranks are killed and replaced. With a daemon running:
 *
 *     for rank in 0 1 2; do ./elastic job 3 $rank & done
 *     kill -9 $!
 *     ./elastic job 3 &        # a spare, which the others take in
 */
#include <collclient.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define STEPS_BETWEEN_LOOKS 20

static void check(coll_status status)
{
    if (status != COLL_OK) {
        fprintf(stderr, "%s\n", coll_last_error());
        exit(EXIT_FAILURE);
    }
}

static void replace(coll_comm **comm, coll_comm *next)
{
    coll_comm_leave(*comm);
    *comm = next;
}

/* A real job would also restore its state here, from a rank that has the latest. */
static coll_status step(coll_comm *comm, long *number, int *count)
{
    *count = 1;
    coll_status status = coll_allreduce(comm, number, number, 1, COLL_INT64, COLL_MAX, NULL);
    return status ? status : coll_allreduce(comm, count, count, 1, COLL_INT32, COLL_SUM, NULL);
}

int main(int argc, char **argv)
{
    if (argc != 3 && argc != 4) {
        fprintf(stderr, "usage: %s NAME SIZE [RANK]\n", argv[0]);
        return EXIT_FAILURE;
    }
    const char *name = argv[1];
    int wanted = (int)strtol(argv[2], NULL, 10), shown = 0;
    coll_client *client;
    coll_comm *comm, *next;
    check(coll_connect(NULL, &client));
    check(argc == 4
              ? coll_comm_join(client, name, (int)strtol(argv[3], NULL, 10), wanted, NULL, &comm)
              : coll_comm_join_spare(client, name, NULL, &comm));

    for (long number = 1;; number++) {
        int count;
        if (step(comm, &number, &count) != COLL_OK) {
            fprintf(stderr, "%s\n", coll_last_error());
            check(coll_comm_shrink(comm, NULL, &next));
            replace(&comm, next);
            continue;
        }
        if (count != shown && coll_comm_rank(comm) == 0) {
            printf("step %ld: %d ranks\n", number, count);
            fflush(stdout);
        }
        shown = count;
        coll_comm_options brief = {.size = sizeof brief, .join_timeout_ms = 200};
        if (count < wanted && number % STEPS_BETWEEN_LOOKS == 0 &&
            coll_comm_grow(comm, name, 1, &brief, &next) == COLL_OK)
            replace(&comm, next);
        usleep(10000);
    }
}
