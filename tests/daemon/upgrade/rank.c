/*
 * test-upgrade-rank STEP...: a rank that has shared memory before it joins, and checks a sum in it
 * after each step. It takes its place from the environment.
 *
 *     wait=FILE   says "running", and waits until the file exists
 *     join[=NAME] goes on in a new communicator; the others need one
 *     spare=NAME  likewise, as a spare
 *     loop=FILE   says "running", and reduces until the file exists
 *     race=FILE   the same without a rest, and then says how long the slowest round took
 *     place=R/N   is rank R of N in later joins
 *     connect     opens a further connection, and goes on with that
 *     hold=BYTES  allocates, and does not free
 *     split, allocate, grow=NAME
 *     shrink      says "running", waits for a failure, and shrinks
 *     repair=NAME likewise, but repairs
 */
#include "base/util.h"

#include <collclient.h>
#include <stdio.h>
#include <string.h>

#define COUNT 20011 /* so many that peers map the buffer */

static coll_client *client;
static coll_comm *comm;
static uint32_t *buffer;
static int own_rank, own_size;

static int number(const char *text)
{
    return text ? (int)strtol(text, NULL, 10) : 0;
}

static void must(coll_status status)
{
    if (!status)
        return;
    printf("%s: %s\n", coll_status_name(status), coll_last_error());
    exit(EXIT_FAILURE);
}

static void allocate(void)
{
    must(coll_mem_alloc(client, COUNT * sizeof *buffer, COLL_HOST, (void **)&buffer));
}

/* Returns whether any rank wants to stop. */
static bool reduce(bool stop)
{
    uint32_t rank = (uint32_t)coll_comm_rank(comm), size = (uint32_t)coll_comm_size(comm);
    for (uint32_t i = 0; i < COUNT; i++)
        buffer[i] = i ? i + rank : stop;
    must(coll_allreduce(comm, buffer, buffer, COUNT, COLL_UINT32, COLL_SUM, NULL));
    for (uint32_t i = 1; i < COUNT; i++) {
        if (buffer[i] != i * size + size * (size - 1) / 2) {
            puts("a wrong sum");
            exit(EXIT_FAILURE);
        }
    }
    return buffer[0];
}

static void loop(const char *file, bool rests)
{
    uint64_t longest = 0;
    reduce(false);
    puts("running");
    for (uint64_t last = clock_now(); !reduce(!access(file, F_OK)); last = clock_now()) {
        longest = max_u64(longest, clock_now() - last);
        if (rests)
            usleep(5000);
    }
    if (!rests)
        printf("longest round: %.2f ms\n", (double)longest / MILLISECOND);
}

static void failure_await(void)
{
    puts("running");
    while (!coll_comm_error(comm))
        usleep(2000);
}

static void step_take(const char *step, char *argument)
{
    if (!strcmp(step, "wait")) {
        for (puts("running"); access(argument, F_OK);) /* until the test's own time-out */
            usleep(2000);
    } else if (!strcmp(step, "join")) {
        must(coll_comm_join(client, argument ? argument : getenv("COLL_JOB"), own_rank, own_size,
                            NULL, &comm));
    } else if (!strcmp(step, "spare")) {
        must(coll_comm_join_spare(client, argument, NULL, &comm));
    } else if (!strcmp(step, "loop") || !strcmp(step, "race")) {
        loop(argument, !strcmp(step, "loop"));
    } else if (!strcmp(step, "connect")) {
        comm = NULL;
        must(coll_connect(NULL, &client));
        allocate();
    } else if (!strcmp(step, "place")) {
        own_rank = number(strsep(&argument, "/"));
        own_size = number(argument);
    } else if (!strcmp(step, "hold")) {
        must(coll_mem_alloc(client, (size_t)number(argument), COLL_HOST, &(void *){NULL}));
    } else if (!strcmp(step, "split")) {
        must(coll_comm_split(comm, 0, coll_comm_rank(comm), NULL, &comm));
    } else if (!strcmp(step, "allocate")) {
        allocate();
    } else if (!strcmp(step, "grow")) {
        must(coll_comm_grow(comm, argument, 1, NULL, &comm));
    } else if (!strcmp(step, "shrink")) {
        failure_await();
        must(coll_comm_shrink(comm, NULL, &comm));
    } else if (!strcmp(step, "repair")) {
        failure_await();
        must(coll_comm_repair(comm, argument, NULL));
    } else {
        puts("an unknown step");
        exit(EXIT_FAILURE);
    }
}

int main(UNUSED int argc, char **argv)
{
    setlinebuf(stdout);
    own_rank = number(getenv("COLL_RANK"));
    own_size = number(getenv("COLL_SIZE"));
    must(coll_connect(NULL, &client));
    allocate();
    for (char *rest; (rest = *++argv);) {
        const char *step = strsep(&rest, "=");
        step_take(step, rest);
        if (comm)
            reduce(false);
    }
    printf("size %d is right\n", comm ? coll_comm_size(comm) : 0);
    coll_disconnect(client);
    return EXIT_SUCCESS;
}
