/*
 * One rank of a peer's benchmark, for benchmarks/compare. The sizes of the buffers, the data, the
 * checks and the timing are colld-bench's own code, and backend.h is all that a library adds. Rank
 * 0 prints the part of colld-bench's JSON that the script reads, as one object after each size.
 *
 * Usage: PROGRAM FOLDER COLLECTIVE reused|fresh MILLISECONDS BYTES...
 *
 * PEER_CPUS, if set, lists the CPU of each rank. If PEER_TCP is set, the data must cross loopback.
 * PEER_RANKS, if set, is the number of ranks that were started.
 */
#include "base/program.h"
#include "benchmarks/peers/backend.h"
#include "cli/bench/method/collective.h"
#include "cli/bench/method/measure.h"
#include <errno.h>
#include <inttypes.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>

#define PAGE 4096
#define MOST_SIZES 1024

static const char *const kind_names[] = {
    [CALL_ALLREDUCE] = "allreduce",
    [CALL_ALLGATHER] = "allgather",
    [CALL_REDUCE_SCATTER] = "reduce-scatter",
    [CALL_BROADCAST] = "broadcast",
    [CALL_ALLTOALL] = "alltoall",
    [CALL_SENDRECV] = "sendrecv",
};

struct peer {
    struct method method;
    uint64_t sizes[MOST_SIZES];
    size_t size_count;
    struct bench_operation operation;
    struct pattern pattern;
    struct backend_call call;
    float *original; /* a copy of the input, for fresh calls */
};

/* --- What is measured --- */

static struct pattern_span peer_input(const struct peer *peer)
{
    return (struct pattern_span){peer->operation.rank, 0, peer->operation.send_count};
}

static bool peer_load(void *context, uint64_t seed)
{
    struct peer *peer = context;
    peer->pattern.seed = seed;
    float *at = peer->call.recv;
    for (int i = 0; i < bench_operation_span_count(&peer->operation); i++) {
        struct pattern_span span = bench_operation_span(&peer->operation, i);
        pattern_poison(&peer->pattern, span, at);
        at += span.count;
    }
    pattern_fill(&peer->pattern, peer_input(peer), peer->call.send);
    if (peer->method.fresh)
        memcpy(peer->original, peer->call.send, peer->operation.send_count * sizeof(float));
    return true;
}

static bool peer_run(UNUSED void *context, uint64_t calls)
{
    backend_run(calls);
    return true;
}

static bool peer_check(void *context, uint64_t *wrong)
{
    const struct peer *peer = context;
    const float *at = peer->call.recv;
    for (int i = 0; i < bench_operation_span_count(&peer->operation); i++) {
        struct pattern_span span = bench_operation_span(&peer->operation, i);
        *wrong += pattern_count_wrong(&peer->pattern, span, at);
        at += span.count;
    }
    if (peer->call.send != peer->call.recv)
        *wrong += pattern_count_wrong(&peer->pattern, peer_input(peer), peer->call.send);
    return true;
}

static bool peer_refresh(void *context)
{
    const struct peer *peer = context;
    memcpy(peer->call.send, peer->original, peer->operation.send_count * sizeof(float));
    return true;
}

static bool peer_barrier(UNUSED void *context)
{
    backend_barrier();
    return true;
}

static bool peer_combine(UNUSED void *context, double *values, size_t count, coll_op op)
{
    backend_combine(values, count, op == COLL_MAX);
    return true;
}

/* --- The sizes --- */

static uint64_t loopback_bytes(void)
{
    FILE *file = fopen("/proc/net/dev", "re");
    uint64_t bytes = 0;
    for (char line[512]; file && fgets(line, sizeof line, file);)
        if (strncmp(line + strspn(line, " "), "lo:", 3) == 0)
            bytes = strtoull(strchr(line, ':') + 1, NULL, 10);
    if (file)
        fclose(file);
    return bytes;
}

static bool peer_measure(struct peer *peer)
{
    struct workload workload = {.context = peer,
                                .load = peer_load,
                                .run = peer_run,
                                .check = peer_check,
                                .refresh = peer_refresh,
                                .barrier = peer_barrier,
                                .combine = peer_combine};
    struct method method = peer->method;
    method.seed = hash_mix(method.seed, peer->operation.total);
    peer->call.count = peer->operation.count;
    backend_prepare(&peer->call);
    struct measurement result;
    uint64_t before = loopback_bytes();
    if (!measure(&workload, &method, &result))
        return false;
    /* Some libraries have collectives that use shared memory whatever transport they are given. */
    uint64_t least = result.samples * result.batch * peer->call.count * sizeof(float);
    if (getenv("PEER_TCP") && peer->operation.ranks > 1 && loopback_bytes() - before < least)
        return program_fail("calls of %zu bytes did not go through TCP",
                            peer->operation.total * sizeof(float));
    if (peer->operation.rank == 0)
        printf("{\"results\": [{\"bytes\": %zu, \"median_us\": %g, \"p99_us\": %g, "
               "\"mean_us\": %g, \"wrong\": %" PRIu64 "}]}\n",
               peer->operation.total * sizeof(float), result.median, result.p99, result.mean,
               result.wrong);
    return fflush(stdout) == 0;
}

static bool peer_sweep(struct peer *peer)
{
    size_t previous = SIZE_MAX;
    for (size_t i = 0; i < peer->size_count; i++) {
        if (!bench_operation_resize(&peer->operation, peer->sizes[i]))
            return false;
        if (peer->operation.total == previous) /* Small sizes may round to the same. */
            continue;
        previous = peer->operation.total;
        if (!peer_measure(peer))
            return false;
    }
    return true;
}

/* Pages that a rank never touches cost nothing, so every buffer can hold a whole message. */
static bool peer_allocate_and_sweep(struct peer *peer)
{
    size_t bytes = (size_t)peer->operation.ranks * sizeof(float);
    for (size_t i = 0; i < peer->size_count; i++)
        bytes = max_u64(bytes, peer->sizes[i]);
    bytes = round_up(bytes, PAGE);
    CLEANUP(free_pointer) float *send = aligned_alloc(PAGE, bytes);
    CLEANUP(free_pointer) float *recv = aligned_alloc(PAGE, bytes);
    CLEANUP(free_pointer) float *original = aligned_alloc(PAGE, bytes);
    if (!send || !recv || !original)
        return program_fail("cannot allocate buffers of %zu bytes", bytes);
    peer->call.send = peer->call.kind == CALL_BROADCAST ? recv : send;
    peer->call.recv = recv;
    peer->original = original;
    /* A library holds the buffers until it stops, and cannot stop while other ranks call it. */
    if (!peer_sweep(peer))
        _exit(EXIT_FAILURE);
    backend_stop();
    return true;
}

/* --- Starting --- */

static bool peer_choose(struct peer *peer, const char *name)
{
    for (size_t i = 0; i < bench_collective_count; i++)
        if (strcmp(name, bench_collectives[i].name) == 0)
            peer->operation.collective = &bench_collectives[i];
    for (size_t i = 0; peer->operation.collective && i < ARRAY_SIZE(kind_names); i++) {
        peer->call.kind = (enum backend_call_kind)i;
        if (strcmp(name, kind_names[i]) == 0)
            return true;
    }
    return program_fail("unknown collective \"%s\"", name);
}

static bool peer_parse(struct peer *peer, size_t count, char **arguments)
{
    if (count < 5 || count - 4 > MOST_SIZES)
        return program_fail("expected: FOLDER COLLECTIVE reused|fresh MILLISECONDS BYTES...");
    uint64_t milliseconds;
    if (!peer_choose(peer, arguments[1]) ||
        !program_number("MILLISECONDS", arguments[3], 1, INT_MAX, &milliseconds))
        return false;
    peer->method.fresh = strcmp(arguments[2], "fresh") == 0;
    peer->method.duration = milliseconds * MILLISECOND;
    peer->size_count = count - 4;
    for (size_t i = 0; i < peer->size_count; i++)
        if (!program_number("BYTES", arguments[i + 4], sizeof(float), INT_MAX * sizeof(float),
                            &peer->sizes[i]))
            return false;
    return true;
}

/* The launchers' own binding would ignore taskset, and differ between them. */
static bool rank_bind(void)
{
    const char *cpus = getenv("PEER_CPUS");
    if (!cpus)
        return true;
    const char *names[] = {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "COLL_RANK"}, *text = NULL;
    for (size_t i = 0; i < ARRAY_SIZE(names) && !text; i++)
        text = getenv(names[i]);
    uint64_t rank;
    if (!program_number("the launcher's rank", text ? text : "", 0, INT_MAX, &rank))
        return false;
    for (uint64_t i = 0; i < rank && strchr(cpus, ','); i++)
        cpus = strchr(cpus, ',') + 1;
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(strtoul(cpus, NULL, 10), &set);
    return sched_setaffinity(0, sizeof set, &set) == 0 ||
           program_fail("cannot bind rank %" PRIu64 ": %s", rank, strerror(errno));
}

/* Under a launcher that does not suit it, each rank of an MPI is a job of its own, and very fast.
 */
static bool ranks_are_together(int ranks)
{
    const char *started = getenv("PEER_RANKS");
    return !started || strtol(started, NULL, 10) == ranks ||
           program_fail("%s ranks were started, but this one is in a job of %d: use the library's "
                        "own launcher, or give srun the right --mpi",
                        started, ranks);
}

int main(int argc, char **argv)
{
    static struct peer peer = {.operation = {.dtype = COLL_FLOAT32, .op = COLL_SUM},
                               .pattern = {.dtype = COLL_FLOAT32, .op = COLL_SUM}};
    peer.method = METHOD_DEFAULTS;
    if (!peer_parse(&peer, (size_t)argc - 1, argv + 1))
        return EXIT_USAGE;
    if (!rank_bind())
        return EXIT_FAILURE;
    int rank, ranks;
    backend_start(argv[1], &rank, &ranks);
    if (!ranks_are_together(ranks))
        return EXIT_FAILURE;
    peer.operation.rank = rank;
    peer.operation.ranks = peer.pattern.ranks = ranks;
    peer.call.next = (rank + 1) % ranks;
    peer.call.previous = (rank + ranks - 1) % ranks;
    bool measured = peer_allocate_and_sweep(&peer);
    bench_operation_release(&peer.operation);
    return measured ? EXIT_SUCCESS : EXIT_FAILURE;
}
