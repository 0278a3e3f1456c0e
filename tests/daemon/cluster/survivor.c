/*
 * test-cluster-survivor NAME RANK SIZE [FIRST_STEP]: a rank that shrinks whenever its communicator
 * fails, until it is killed or a shrink is refused. It prints each size that it has, or the error.
 *
 *     spare      it joins as a spare
 *     keep       it does not leave its old communicators
 *     grow=N     it grows by N spares
 *     shrink=N   it shrinks at once, and excludes the last N ranks the first time
 */
#include <collclient.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MOST_RANKS 16

static int keeps;

static void must(coll_status status)
{
    if (!status)
        return;
    printf("%s: %s\n", coll_status_name(status), coll_last_error());
    exit(EXIT_FAILURE);
}

static int number(const char *text)
{
    return (int)strtol(text, NULL, 10);
}

static void replace(coll_comm **comm, coll_comm *next)
{
    if (!keeps)
        must(coll_comm_leave(*comm));
    *comm = next;
    printf("size %d\n", coll_comm_size(next));
}

static void shrink(coll_comm **comm, int excluded)
{
    int exclude[MOST_RANKS];
    coll_shrink_options options = {.size = sizeof options, .exclude = exclude};
    for (int i = 0; i < excluded && i < MOST_RANKS; i++)
        exclude[options.exclude_count++] = coll_comm_size(*comm) - 1 - i;
    coll_comm *next;
    must(coll_comm_shrink(*comm, &options, &next));
    replace(comm, next);
}

int main(int argc, char **argv)
{
    if (argc < 4) {
        fputs("usage: test-cluster-survivor NAME RANK SIZE [FIRST_STEP]\n", stderr);
        return EXIT_FAILURE;
    }
    const char *name = argv[1], *step = argc > 4 ? argv[4] : "";
    keeps = !strcmp(step, "keep");
    setlinebuf(stdout);
    coll_client *client;
    coll_comm *comm = NULL, *next;
    must(coll_connect(NULL, &client));
    must(strcmp(step, "spare")
             ? coll_comm_join(client, name, number(argv[2]), number(argv[3]), NULL, &next)
             : coll_comm_join_spare(client, name, NULL, &next));
    replace(&comm, next);
    if (strstr(step, "grow=") &&
        !coll_comm_grow(comm, name, number(step + strlen("grow=")), NULL, &next))
        replace(&comm, next);
    if (strstr(step, "shrink="))
        shrink(&comm, number(step + strlen("shrink=")));
    for (;; usleep(2000))
        if (coll_comm_error(comm))
            shrink(&comm, 0);
}
