/*
 * One rank of the cluster tests' jobs. It takes its place from the launcher's environment.
 *
 *     check      reduces a few sizes and checks every element
 *     loop       does so again and again, until some rank gets SIGTERM
 *     load       the same, with a large message
 *     id FILE    checks a communicator whose id rank 0 passes on in FILE
 *     form N     forms N more communicators, and prints the median time
 *     steps ...  checks, and then joins more communicators: see steps()
 *     only ...   takes those steps, and joins nothing else
 */
#include "base/util.h"

#include <collclient.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#define MOST_ELEMENTS 300007
#define MOST_FORMS 10000

static volatile sig_atomic_t terminated;

static void on_term(UNUSED int number)
{
    terminated = 1;
}

static _Noreturn void fail(const char *what, const char *why)
{
    printf("%s: %s\n", what, why);
    exit(EXIT_FAILURE);
}

static void must(coll_status status)
{
    if (status)
        fail(coll_status_name(status), coll_last_error());
}

static uint32_t element(uint64_t round, int rank, size_t index)
{
    return (uint32_t)hash_mix(round << 16 | (uint64_t)rank, index << 32);
}

static void check_count(coll_comm *comm, uint64_t round, size_t count)
{
    static uint32_t input[MOST_ELEMENTS], output[MOST_ELEMENTS];
    int rank = coll_comm_rank(comm), size = coll_comm_size(comm);
    for (size_t i = 0; i < count; i++)
        input[i] = element(round, rank, i);
    memset(output, 0xa5, count * sizeof *output);
    must(coll_allreduce(comm, input, output, count, COLL_UINT32, COLL_SUM, NULL));
    for (size_t i = 0; i < count; i++) {
        uint32_t sum = 0;
        for (int other = 0; other < size; other++)
            sum += element(round, other, i);
        if (output[i] != sum)
            fail("allreduce", "a wrong sum");
    }
}

static void check(coll_comm *comm)
{
    check_count(comm, 1, 1);
    check_count(comm, 2, 1001);
    check_count(comm, 3, MOST_ELEMENTS);
}

static void loop(coll_comm *comm, size_t count)
{
    signal(SIGTERM, on_term);
    check(comm);
    puts("running");
    for (int32_t stop = 0, round = 0; !stop; round++) {
        check_count(comm, (uint64_t)round, count);
        usleep(10000);
        stop = terminated;
        must(coll_allreduce(comm, &stop, &stop, 1, COLL_INT32, COLL_MAX, NULL));
    }
}

static int time_compare(const void *first, const void *second)
{
    return (*(const double *)first > *(const double *)second) -
           (*(const double *)first < *(const double *)second);
}

static void form(coll_client *client, coll_comm *comm, size_t count)
{
    static double times[MOST_FORMS];
    if (!count || count > MOST_FORMS)
        fail("form", "a bad count");
    for (size_t i = 0; i < count; i++) {
        coll_comm *fresh;
        must(coll_barrier(comm, NULL));
        uint64_t began = clock_now();
        must(coll_comm_join_env(client, NULL, NULL, &fresh));
        times[i] = (double)(clock_now() - began) / MILLISECOND;
        check_count(fresh, i, 1);
        must(coll_comm_leave(fresh));
    }
    must(coll_allreduce(comm, times, times, count, COLL_FLOAT64, COLL_MAX, NULL));
    qsort(times, count, sizeof *times, time_compare);
    if (coll_comm_rank(comm) == 0)
        printf("formed in %.2f ms (median), %.2f ms (99th percentile)\n", times[count / 2],
               times[count * 99 / 100]);
}

static coll_comm *join_by_id(coll_client *client, const char *path)
{
    const char *rank = getenv("COLL_RANK"), *size = getenv("COLL_SIZE");
    if (!rank || !size)
        fail("id", "COLL_RANK and COLL_SIZE must be set");
    coll_id id;
    bool makes = !strcmp(rank, "0");
    if (makes)
        must(coll_id_create(client, &id));
    for (bool passed = false; !passed; usleep(2000)) { /* until the test's own time-out */
        FILE *file = fopen(path, makes ? "we" : "re");
        if (!file)
            continue;
        passed = makes ? fwrite(&id, sizeof id, 1, file) : fread(&id, sizeof id, 1, file);
        fclose(file);
    }
    coll_comm *comm;
    must(coll_comm_join_id(client, &id, (int)strtol(rank, NULL, 10), (int)strtol(size, NULL, 10),
                           NULL, &comm));
    return comm;
}

static coll_comm *join_as(coll_client *client, const char *name, const char *rank, const char *size)
{
    coll_comm *comm;
    if (*name == '=') {
        must(coll_comm_join(client, name, (int)strtol(rank, NULL, 10), (int)strtol(size, NULL, 10),
                            NULL, &comm));
        return comm;
    }
    setenv("RANK", rank, 1);
    setenv("WORLD_SIZE", size, 1);
    setenv("LOCAL_WORLD_SIZE", size, 1);
    must(coll_comm_join_env(client, name, NULL, &comm));
    return comm;
}

/*
 * "NAME:RANK:SIZE" joins, checks and leaves: through the environment, unless the name starts with
 * '='. "exec" takes the remaining steps in a new program. Any other step is a file to wait for.
 */
static void steps(coll_client *client, char **step)
{
    for (; *step; step++) {
        if (!strcmp(*step, "exec")) {
            *step = "only";
            execv("/proc/self/exe", step - 1);
            fail("exec", strerror(errno));
        }
        char name[32], rank[8], size[8];
        if (sscanf(*step, "%31[^:]:%7[^:]:%7s", name, rank, size) != 3) {
            printf("awaits %s\n", *step);
            while (access(*step, F_OK))
                usleep(2000);
            continue;
        }
        coll_comm *comm = join_as(client, name, rank, size);
        const char *job = getenv("TEST_JOB");
        check_count(comm, job ? strtoul(job, NULL, 10) : 0, 1);
        must(coll_comm_leave(comm));
    }
}

int main(int argc, char **argv)
{
    const char *mode = argc > 1 ? argv[1] : "check", *argument = argc > 2 ? argv[2] : "";
    setlinebuf(stdout);
    coll_client *client;
    coll_comm *comm;
    must(coll_connect(NULL, &client));
    if (!strcmp(mode, "only")) {
        steps(client, argv + 2);
        puts("each step is right");
        coll_disconnect(client);
        return EXIT_SUCCESS;
    }
    if (!strcmp(mode, "id"))
        comm = join_by_id(client, argument);
    else
        must(coll_comm_join_env(client, NULL, NULL, &comm));
    if (!strcmp(mode, "loop") || !strcmp(mode, "load"))
        loop(comm, strcmp(mode, "load") ? 1001 : MOST_ELEMENTS);
    else if (!strcmp(mode, "form"))
        form(client, comm, strtoul(argument, NULL, 10));
    else
        check(comm);
    if (!strcmp(mode, "steps"))
        steps(client, argv + 2);
    printf("rank %d of %d is right\n", coll_comm_rank(comm), coll_comm_size(comm));
    must(coll_comm_leave(comm));
    coll_disconnect(client);
    return EXIT_SUCCESS;
}
