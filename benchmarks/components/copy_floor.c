/*
 * The least that moving a call's bytes costs on a node. Bare processes, each on a core, pass a
 * buffer round a ring or make a reduce-scatter, with nothing but the copies and their barriers.
 * Each way is tried with several chunks and kinds of store, and its best time is shown.
 */
#include "base/text.h"
#include "benchmarks/race/require.h"
#include "cli/bench/method/measure.h"
#include "kernels/cpu/cpu.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>

#define MOST_RANKS 16
#define MOST_BYTES (128 * MIB)
#define LONGEST_CHUNK (512 * KIB)
#define SAMPLES 15
#define SAMPLE_BYTES (4 * MIB)

static struct {
    struct {
        _Alignas(128) _Atomic uint64_t meetings;
        pid_t pid;
        _Alignas(4096) char stages[2][LONGEST_CHUNK], input[MOST_BYTES];
    } ranks[MOST_RANKS];
} *shared;

static unsigned self, count, left;
static char *input, *output; /* private, and at one address in all ranks */

struct trial {
    size_t bytes, chunk;
    enum copy_kind kind;
};

static void meet(void)
{
    uint64_t meetings = ++shared->ranks[self].meetings;
    for (unsigned rank = 0; rank < count; rank++)
        while (shared->ranks[rank].meetings < meetings)
            continue;
}

static void copy(void *to, const void *from, size_t bytes, enum copy_kind kind)
{
    copy_on_cpu(&to, 1, from, bytes, kind);
}

static void pass_shared(struct trial trial)
{
    meet();
    copy(output, shared->ranks[left].input, trial.bytes, trial.kind);
    meet();
}

static void pass_by_kernel(struct trial trial)
{
    meet();
    REQUIRE(process_vm_readv(shared->ranks[left].pid, &(struct iovec){output, trial.bytes}, 1,
                             &(struct iovec){input, trial.bytes}, 1, 0) == (ssize_t)trial.bytes,
            "cannot read another process: %s", strerror(errno));
    meet();
}

static char *stage_of(unsigned rank, uint64_t meetings)
{
    return shared->ranks[rank].stages[meetings % 2];
}

static void pass_staged(struct trial trial)
{
    for (size_t at = 0; at < trial.bytes; at += trial.chunk) {
        uint64_t turn = shared->ranks[self].meetings;
        copy(stage_of(self, turn), input + at, trial.chunk, COPY_TO_SHARED);
        meet();
        copy(output + at, stage_of(left, turn), trial.chunk, trial.kind);
    }
}

static void reduce_scatter_staged(struct trial trial)
{
    size_t block = trial.bytes / count, piece = trial.chunk / count;
    for (size_t at = 0; at < block; at += piece) {
        uint64_t turn = shared->ranks[self].meetings;
        const void *inputs[MOST_RANKS];
        for (unsigned rank = 0; rank < count; rank++) {
            const char *own = input + rank * block + at;
            inputs[rank] = rank == self ? own : stage_of(rank, turn) + self * piece;
            if (rank != self)
                copy(stage_of(self, turn) + rank * piece, own, piece, trial.kind);
        }
        meet();
        reduce_on_cpu(&(struct reduce_job){inputs, &(void *){output + at}, count, 1,
                                           .count = piece / sizeof(float), .dtype = COLL_FLOAT32,
                                           .op = COLL_SUM});
    }
}

static double trial_time(void (*run)(struct trial), struct trial trial)
{
    double samples[SAMPLES];
    size_t calls = max_u64(SAMPLE_BYTES / trial.bytes, 1);
    for (size_t sample = 0; sample < SAMPLES; sample++) {
        uint64_t start = clock_now();
        for (size_t call = 0; call < calls; call++)
            run(trial);
        samples[sample] = (double)(clock_now() - start) / (double)calls / MICROSECOND;
    }
    struct measurement measurement;
    measurement_summarize(&measurement, samples, SAMPLES);
    return measurement.median;
}

static void row_print(const char *name, void (*run)(struct trial), bool has_chunks, bool has_kinds)
{
    static const size_t sizes[] = {64 * KIB, MIB, 16 * MIB, MOST_BYTES};
    if (!self)
        printf("%-34s", name);
    for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
        double best = 0;
        size_t longest = min_u64(sizes[i], LONGEST_CHUNK);
        for (size_t chunk = longest; chunk >= (has_chunks ? 32 * KIB : longest); chunk /= 4) {
            for (int kind = COPY_PLAIN; kind <= (has_kinds ? COPY_STREAMING : COPY_PLAIN); kind++) {
                double time = trial_time(run, (struct trial){sizes[i], chunk, kind});
                best = best && best < time ? best : time;
            }
        }
        if (!self)
            printf(" %10.2f%s", best, i + 1 < ARRAY_SIZE(sizes) ? "" : "\n");
    }
}

static void core_take(void)
{
    cpu_set_t cores, own = {0};
    REQUIRE(!sched_getaffinity(0, sizeof cores, &cores) && CPU_COUNT(&cores) >= (int)count,
            "each rank needs a core");
    unsigned place = self * (unsigned)CPU_COUNT(&cores) / count;
    for (int core = 0; !CPU_COUNT(&own); core++)
        if (CPU_ISSET(core, &cores) && !place--)
            CPU_SET(core, &own);
    sched_setaffinity(0, sizeof own, &own);
}

static void rank_run(void)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    prctl(PR_SET_PTRACER, getppid());
    left = (self + count - 1) % count;
    core_take();
    shared->ranks[self].pid = getpid();
    memset(input, 0x3f, MOST_BYTES); /* floats that are not subnormal */
    memcpy(shared->ranks[self].input, input, MOST_BYTES);
    if (!self)
        printf("%-34s %10s %10s %10s %10s\n", "us", "64 KiB", "1 MiB", "16 MiB", "128 MiB");
    row_print("ring, one copy from shared memory", pass_shared, false, true);
    row_print("ring, two copies", pass_staged, true, true);
    row_print("reduce-scatter, two copies", reduce_scatter_staged, true, true);
    row_print("ring, one copy by the kernel", pass_by_kernel, false, false);
}

int main(int argc, char **argv)
{
    uint64_t ranks = 0;
    REQUIRE(argc == 2 && text_to_number(argv[1], MOST_RANKS, &ranks) && ranks > 1 &&
                ranks == power_of_two_floor(ranks),
            "usage: copy-floor 2|4|8|16");
    count = (unsigned)ranks;
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE,
                  MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    input = aligned_alloc(4096, 2 * MOST_BYTES);
    REQUIRE(shared != MAP_FAILED && input, "out of memory");
    output = input + MOST_BYTES;
    setvbuf(stdout, NULL, _IONBF, 0);
    for (self = 0; self < count; self++) {
        pid_t child = fork();
        REQUIRE(child >= 0, "cannot fork: %s", strerror(errno));
        if (!child) {
            rank_run();
            return EXIT_SUCCESS;
        }
    }
    int status = 0; /* If one fails, the others end with this process. */
    while (!status && wait(&status) > 0)
        continue;
    return status ? EXIT_FAILURE : EXIT_SUCCESS;
}
