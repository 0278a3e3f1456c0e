/*
 * What jobs cost each other. Ranks 0 and 1 are one job, and 2 and 3 another. In the layout AAAA
 * they share one daemon's engine; in abab they share two daemons and the link between them.
 *
 *     sharing-benchmark [FILTER...]     as for the tests; COLLD_BENCH_MS is the time of each row
 */
#include "tests/support/suite.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#define MOST_SAMPLES (4 * MIB)
#define IDLE_CLIENTS 1000
#define IDLE_REPEATS 5
#define OTHER_USER 54321
#define BUSY_BYTES (4 * MIB)
#define MOST_BUSY 32
#define DOOMED_COMMUNICATORS 4000

struct load {
    uint64_t bytes; /* 0 for no job */
    uint32_t weight;
};

/* Times are in microseconds. */
struct result {
    double gigabytes_per_second, median, p99;
};

static struct {
    struct result results[2]; /* [job] */
    atomic_int measuring;     /* ranks */
} *shared;
static uint64_t duration;

static int compare_doubles(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static double quantile(double *samples, size_t count, double fraction)
{
    qsort(samples, count, sizeof *samples, compare_doubles);
    return samples[(size_t)(fraction * (double)(count - 1))];
}

/* Returns whether either rank asked to stop, which the first element carries. */
static bool job_call(struct test_rank *job, float *input, float *output, size_t count, bool stop)
{
    input[0] = (float)stop;
    input[count - 1] = (float)random_below(&job->common, 1000);
    CHECK_OK(coll_allreduce(job->comm, input, output, count, COLL_FLOAT32, COLL_SUM, NULL));
    CHECK(output[count - 1] == 2 * input[count - 1]);
    return output[0] != 0;
}

/* A job keeps up its load until the other has been measured too. */
static struct result job_measure(struct test_rank *job, float *input, float *output, uint64_t bytes)
{
    static double samples[MOST_SAMPLES];
    size_t calls = 0, count = bytes / sizeof(float);
    uint64_t start = clock_now(), now = start;
    for (bool over = false; !over;) {
        uint64_t before = now;
        over = job_call(job, input, output, count,
                        now - start > duration || calls + 1 == MOST_SAMPLES);
        now = clock_now();
        samples[calls++] = (double)(now - before) / MICROSECOND;
    }
    shared->measuring--;
    while (!job_call(job, input, output, count, !shared->measuring))
        continue;
    return (struct result){(double)(calls * bytes) / (double)(now - start),
                           quantile(samples, calls, 0.5), quantile(samples, calls, 0.99)};
}

static void job_run(struct test_rank *self, struct load load)
{
    struct test_rank job = {.client = self->client, .rank = self->rank % 2, .size = 2};
    float *input, *output;
    CHECK_OK(rank_join(&job, self->rank < 2 ? "first" : "second",
                       &(coll_comm_options){.weight = load.weight}));
    CHECK_OK(coll_mem_alloc(job.client, load.bytes, COLL_HOST, (void **)&input));
    CHECK_OK(coll_mem_alloc(job.client, load.bytes, COLL_HOST, (void **)&output));
    memset(input, 0, load.bytes);
    CHECK_OK(coll_allreduce(job.comm, input, output, load.bytes / sizeof(float), COLL_FLOAT32,
                            COLL_SUM, NULL));
    shared->measuring++;
    rank_meet(self);
    struct result result = job_measure(&job, input, output, load.bytes);
    if (job.rank == 0)
        shared->results[self->rank / 2] = result;
    CHECK_OK(coll_mem_free(job.client, input));
    CHECK_OK(coll_mem_free(job.client, output));
    rank_leave(&job);
}

static void jobs_run(struct test_rank *self, struct load first, struct load second)
{
    struct load own = self->rank < 2 ? first : second;
    if (own.bytes) {
        job_run(self, own);
    } else {
        rank_meet(self);
        nanosleep((struct timespec[]){timespec_from(duration)}, NULL); /* Meeting polls. */
    }
    rank_meet(self);
}

static void bench_bulk(struct test_rank *self)
{
    static const struct load rows[][2] = {{{64 * MIB, 1}, {0, 0}},
                                          {{64 * MIB, 1}, {64 * MIB, 1}},
                                          {{64 * MIB, 1}, {16 * MIB, 1}},
                                          {{64 * MIB, 3}, {64 * MIB, 1}}};
    for (size_t i = 0; i < ARRAY_SIZE(rows); i++) {
        jobs_run(self, rows[i][0], rows[i][1]);
        if (self->rank)
            continue;
        printf("  %2lu MiB, weight %u: %5.2f GB/s", rows[i][0].bytes / MIB, rows[i][0].weight,
               shared->results[0].gigabytes_per_second);
        if (rows[i][1].bytes)
            printf("; %2lu MiB, weight %u: %5.2f GB/s; ratio %.2f", rows[i][1].bytes / MIB,
                   rows[i][1].weight, shared->results[1].gigabytes_per_second,
                   shared->results[0].gigabytes_per_second /
                       shared->results[1].gigabytes_per_second);
        printf("\n");
    }
}

static void bench_small(struct test_rank *self)
{
    static const struct load rows[] = {{0, 0}, {64 * MIB, 1}, {64 * MIB, 100}};
    for (size_t i = 0; i < ARRAY_SIZE(rows); i++) {
        jobs_run(self, (struct load){KIB, 1}, rows[i]);
        if (self->rank)
            continue;
        printf("  1 KiB: median %7.1f us, p99 %7.1f us", shared->results[0].median,
               shared->results[0].p99);
        if (rows[i].bytes)
            printf("; beside %lu MiB, weight %u, at %.2f GB/s", rows[i].bytes / MIB, rows[i].weight,
                   shared->results[1].gigabytes_per_second);
        printf("\n");
    }
}

static void idlers_connect(const struct test_rank *self, coll_client **clients)
{
    for (int i = 0; i < IDLE_CLIENTS; i++) {
        coll_comm *comm;
        CHECK_OK(coll_connect(rank_daemon(self)->socket, &clients[i]));
        CHECK_OK(coll_comm_join(clients[i], "idle", 0, 1, NULL, &comm));
        CHECK_OK(coll_barrier(comm, NULL));
    }
}

/* Rank 2 holds the idle clients, in every other turn. */
static void bench_idle(struct test_rank *self)
{
    static coll_client *clients[IDLE_CLIENTS];
    double latencies[2][IDLE_REPEATS], rates[2][IDLE_REPEATS];
    duration /= 4;
    for (int turn = 0; turn < 2 * IDLE_REPEATS; turn++) {
        bool holds = turn % 2 && self->rank == 2;
        if (holds)
            idlers_connect(self, clients);
        rank_meet(self);
        jobs_run(self, (struct load){KIB, 1}, (struct load){0});
        latencies[turn % 2][turn / 2] = shared->results[0].median;
        jobs_run(self, (struct load){16 * MIB, 1}, (struct load){0});
        rates[turn % 2][turn / 2] = shared->results[0].gigabytes_per_second;
        for (int i = 0; holds && i < IDLE_CLIENTS; i++)
            coll_disconnect(clients[i]);
        if (holds)
            CHECK_EVENTUALLY(daemon_communicators(rank_daemon(self)) == 0);
        rank_meet(self);
    }
    for (int idle = 0; idle < 2 && self->rank == 0; idle++)
        printf("  %4d idle clients, each in a communicator: 1 KiB %6.1f us, 16 MiB %5.2f GB/s\n",
               idle * IDLE_CLIENTS, quantile(latencies[idle], IDLE_REPEATS, 0.5),
               quantile(rates[idle], IDLE_REPEATS, 0.5));
}

/* Ranks 2 and 3 get a client of another user. The first join makes the coordinator known. */
static struct test_rank job_of_user(struct test_rank *self)
{
    struct test_rank job = {.client = self->client, .rank = self->rank % 2, .size = 2};
    if (geteuid())
        check_skip("only root can act as two users");
    CHECK(chmod(world->folder, 0711) == 0);
    if (self->rank < 2)
        return job;
    CHECK(seteuid(OTHER_USER) == 0);
    CHECK_OK(coll_connect(rank_daemon(self)->socket, &job.client));
    CHECK(seteuid(0) == 0);
    return job;
}

/* Keeps so many communicators busy until the other job has been measured. Returns its own GB/s. */
static double crowd_run(struct test_rank *self, struct test_rank job, int count)
{
    coll_comm *comms[MOST_BUSY];
    coll_request *requests[MOST_BUSY] = {0};
    int32_t *buffers[MOST_BUSY];
    for (int i = 0; i < count; i++) {
        CHECK_OK(rank_join(&job, "crowd", NULL));
        comms[i] = job.comm;
        CHECK_OK(coll_mem_alloc(job.client, BUSY_BYTES, COLL_HOST, (void **)&buffers[i]));
        CHECK_OK(coll_allreduce(comms[i], buffers[i], buffers[i], BUSY_BYTES / 4, COLL_INT32,
                                COLL_MAX, NULL));
    }
    rank_meet(self);
    uint64_t start = clock_now(), calls = 0;
    for (int i = 0, left = count; left; i = (i + 1) % count) {
        coll_call call = {.size = sizeof call, .request = &requests[i]};
        if (!comms[i])
            continue;
        if (requests[i])
            CHECK_OK(coll_request_wait(requests[i]));
        if (*buffers[i]) {
            CHECK_OK(coll_comm_leave(comms[i]));
            CHECK_OK(coll_mem_free(job.client, buffers[i]));
            comms[i] = NULL;
            left--;
            continue;
        }
        *buffers[i] = !shared->measuring;
        calls++;
        CHECK_OK(coll_allreduce(comms[i], buffers[i], buffers[i], BUSY_BYTES / 4, COLL_INT32,
                                COLL_MAX, &call));
    }
    return (double)(calls * BUSY_BYTES) / (double)(clock_now() - start);
}

static void bench_crowd(struct test_rank *self)
{
    struct test_rank job = job_of_user(self);
    for (int row = 0; row < 4; row++) {
        int count = row % 2 ? MOST_BUSY : 1;
        uint64_t bytes = row < 2 ? KIB : BUSY_BYTES;
        if (self->rank < 2)
            job_run(self, (struct load){bytes, 1});
        else
            shared->results[1].gigabytes_per_second = crowd_run(self, job, count);
        rank_meet(self);
        if (!self->rank)
            printf("  %4lu KiB: median %7.1f us, p99 %7.1f us, %5.2f GB/s; beside another user's "
                   "%2d at %.2f GB/s\n",
                   bytes / KIB, shared->results[0].median, shared->results[0].p99,
                   shared->results[0].gigabytes_per_second, count,
                   shared->results[1].gigabytes_per_second);
        rank_meet(self);
    }
    if (self->rank >= 2)
        coll_disconnect(job.client);
}

/* Each step is a job's whole life, and so needs every thread of the daemon. */
static void steps_measure(struct test_rank *job)
{
    uint64_t start = clock_now(), longest = 0, steps = 0;
    for (bool over = false; !over; steps++) {
        uint64_t before = clock_now();
        float *buffer;
        CHECK_OK(rank_join(job, "step", NULL));
        CHECK_OK(coll_mem_alloc(job->client, KIB, COLL_HOST, (void **)&buffer));
        over = job_call(job, buffer, buffer + 2, 2, before - start > duration);
        CHECK_OK(coll_mem_free(job->client, buffer));
        rank_leave(job);
        longest = max_u64(longest, clock_now() - before);
    }
    if (!job->rank)
        printf("  beside the death of %d communicators: %lu short jobs, the longest %.1f ms\n",
               DOOMED_COMMUNICATORS, steps, (double)longest / MILLISECOND);
}

static void bench_death(struct test_rank *self)
{
    struct test_rank job = job_of_user(self);
    for (int i = 0; self->rank >= 2 && i < DOOMED_COMMUNICATORS; i++)
        CHECK_OK(rank_join(&job, "doomed", NULL));
    rank_meet(self);
    if (self->rank >= 2)
        rank_die(self);
    steps_measure(&job);
}

static const struct test benchmarks[] = {
    {"bulk", bench_bulk, "AAAA abab", TEST_UNJOINED},
    {"small", bench_small, "AAAA abab", TEST_UNJOINED},
    {"idle", bench_idle, "AAAA abab", TEST_UNJOINED},
    {"crowd", bench_crowd, "AAAA abab", 0},
    {"death", bench_death, "AAAA abab", 0},
    {0},
};

int main(int argc, char **argv)
{
    struct rlimit files;
    if (!getrlimit(RLIMIT_NOFILE, &files))
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    duration = suite_setting("COLLD_BENCH_MS", 2000) * MILLISECOND;
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    return shared == MAP_FAILED ? EXIT_FAILURE : tests_main(benchmarks, argc, argv);
}
