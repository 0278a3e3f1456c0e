/*
 * A float32 sum with MPI_Allreduce(), checked and timed by colld-bench's own code, for
 * scripts/compare. It prints the part of colld-bench's JSON that the script reads.
 *
 * Usage: mpi_allreduce reused|fresh MILLISECONDS BYTES...
 */
#include "libclient/tools/bench/measure.h"
#include "libclient/tools/bench/pattern.h"
#include "libclient/tools/program.h"
#include <inttypes.h>
#include <mpi.h>
#include <stdio.h>
#include <string.h>

#define PAGE 4096
#define MOST_SIZES 1024

/* MPI's default error handler ends the job, so its calls need no checks. */
struct peer {
    int rank;
    struct pattern pattern;
    size_t count;
    float *send, *recv, *original;
};

static struct pattern_span peer_span(const struct peer *peer, int rank)
{
    return (struct pattern_span){rank, 0, peer->count};
}

static bool peer_load(void *context, uint64_t seed)
{
    struct peer *peer = context;
    peer->pattern.seed = seed;
    pattern_poison(&peer->pattern, peer_span(peer, PATTERN_REDUCED), peer->recv);
    pattern_fill(&peer->pattern, peer_span(peer, peer->rank), peer->send);
    if (peer->original)
        memcpy(peer->original, peer->send, peer->count * sizeof(float));
    return true;
}

static bool peer_run(void *context, uint64_t calls)
{
    const struct peer *peer = context;
    for (uint64_t i = 0; i < calls; i++)
        MPI_Allreduce(peer->send, peer->recv, (int)peer->count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    return true;
}

static bool peer_check(void *context, uint64_t *wrong)
{
    const struct peer *peer = context;
    *wrong += pattern_count_wrong(&peer->pattern, peer_span(peer, PATTERN_REDUCED), peer->recv) +
              pattern_count_wrong(&peer->pattern, peer_span(peer, peer->rank), peer->send);
    return true;
}

static bool peer_refresh(void *context)
{
    const struct peer *peer = context;
    memcpy(peer->send, peer->original, peer->count * sizeof(float));
    return true;
}

static bool peer_barrier(UNUSED void *context)
{
    MPI_Barrier(MPI_COMM_WORLD);
    return true;
}

static bool peer_combine(UNUSED void *context, double *values, size_t count, coll_op op)
{
    MPI_Allreduce(MPI_IN_PLACE, values, (int)count, MPI_DOUBLE, op == COLL_MAX ? MPI_MAX : MPI_SUM,
                  MPI_COMM_WORLD);
    return true;
}

static bool peer_measure(struct peer *peer, struct method method, uint64_t bytes, bool first)
{
    struct subject subject = {peer,         peer_load,    peer_run,    peer_check,
                              peer_refresh, peer_barrier, peer_combine};
    struct measurement result;
    peer->count = bytes / sizeof(float);
    method.seed = hash_mix(method.seed, peer->count);
    if (!measure(&subject, &method, &result))
        return false;
    if (peer->rank == 0)
        printf("%s{\"bytes\": %" PRIu64 ", \"median_us\": %g, \"p99_us\": %g, \"wrong\": %" PRIu64
               "}\n",
               first ? "{\"results\": [" : ",", bytes, result.median, result.p99, result.wrong);
    return true;
}

static bool sizes_sweep(struct method method, const uint64_t *sizes, size_t count)
{
    size_t bytes = PAGE;
    for (size_t i = 0; i < count; i++)
        bytes = max_u64(bytes, round_up(sizes[i], PAGE));
    CLEANUP(free_pointer) float *send = aligned_alloc(PAGE, bytes);
    CLEANUP(free_pointer) float *recv = aligned_alloc(PAGE, bytes);
    CLEANUP(free_pointer) float *original = method.fresh ? aligned_alloc(PAGE, bytes) : NULL;
    if (!send || !recv || (method.fresh && !original))
        return program_fail("out of memory");

    struct peer peer = {.pattern = {.dtype = COLL_FLOAT32, .op = COLL_SUM},
                        .send = send,
                        .recv = recv,
                        .original = original};
    MPI_Comm_rank(MPI_COMM_WORLD, &peer.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &peer.pattern.ranks);
    for (size_t i = 0; i < count; i++)
        if (!peer_measure(&peer, method, sizes[i], i == 0))
            return false;
    if (peer.rank == 0)
        puts("]}");
    return true;
}

static bool arguments_run(size_t count, char **arguments)
{
    if (count < 3 || count - 2 > MOST_SIZES)
        return program_fail("expected: reused|fresh MILLISECONDS BYTES...");
    uint64_t milliseconds, sizes[MOST_SIZES];
    if (!program_number("MILLISECONDS", arguments[1], 1, INT_MAX, &milliseconds))
        return false;
    for (size_t i = 0; i < count - 2; i++)
        if (!program_number("BYTES", arguments[i + 2], sizeof(float), INT_MAX * sizeof(float),
                            &sizes[i]))
            return false;
    struct method method = METHOD_DEFAULTS;
    method.fresh = strcmp(arguments[0], "fresh") == 0;
    method.duration = milliseconds * MILLISECOND;
    return sizes_sweep(method, sizes, count - 2);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    if (!arguments_run((size_t)argc - 1, argv + 1))
        MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
    MPI_Finalize();
    return EXIT_SUCCESS;
}
