/* What the daemon and the library cost, keep and depend on. */
#include "tests/support/suite.h"
#include "tests/support/sweep.h"

#include <elf.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

/* Sanitizers hold freed memory back and add their own, so figures of memory mean nothing there. */
#ifdef COLLD_SANITIZED
#define MEMORY_COUNTS false
#else
#define MEMORY_COUNTS true
#endif

#ifdef __SANITIZE_THREAD__
#define SLEEP_COUNTS false
#else
#define SLEEP_COUNTS true
#endif

struct usage {
    int fds, shared_mappings;
    int64_t threads, heap_kib;
};

static struct usage usage_of(pid_t pid)
{
    struct usage usage = {process_count_fds(pid, ""), process_count_mappings(pid, "memfd:"),
                          process_figure(pid, "Threads"), process_figure(pid, "RssAnon")};
    CHECK(usage.fds > 0 && usage.threads > 0 && usage.heap_kib > 0);
    return usage;
}

/* Clean-up may lag, so the process gets some time to come back down. */
static void usage_check_flat(pid_t pid, const struct usage *before)
{
    for (uint64_t deadline = clock_now() + EVENTUALLY_WITHIN;; usleep(1000)) {
        struct usage now = usage_of(pid);
        if (now.fds <= before->fds && now.shared_mappings <= before->shared_mappings &&
            now.threads <= before->threads &&
            (!MEMORY_COUNTS || now.heap_kib <= before->heap_kib + 512))
            return;
        CHECK_THAT(clock_now() < deadline,
                   "the %s grew: descriptors %d to %d, shared mappings %d to %d, threads %ld to "
                   "%ld, KiB %ld to %ld",
                   pid == getpid() ? "client" : "daemon", before->fds, now.fds,
                   before->shared_mappings, now.shared_mappings, before->threads, now.threads,
                   before->heap_kib, now.heap_kib);
    }
}

static void loop_check_flat(struct test_rank *self, void (*step)(struct test_rank *, int round),
                            int rounds)
{
    pid_t daemon = rank_daemon(self)->pid;
    for (int round = 0; round < rounds / 5; round++)
        step(self, round);
    struct usage before[] = {usage_of(getpid()), usage_of(daemon)};
    rank_meet(self);
    for (int round = rounds / 5; round < rounds; round++)
        step(self, round);
    usage_check_flat(getpid(), &before[0]);
    usage_check_flat(daemon, &before[1]);
    rank_meet(self);
}

static void step_join(struct test_rank *self, int round)
{
    char label[16];
    snprintf(label, sizeof label, "turn%d", round);
    CHECK_OK(rank_join(self, label, NULL));
    trial_run(self, &(struct recipe){ALLREDUCE, COLL_INT32, .count = 9000,
                                     .memory = {&memory_heap, &memory_shared},
                                     .mode = round % 2 ? &mode_request_polled : &mode_blocking});
    rank_leave(self);
}

/* Disconnecting must leave the communicator and free the memory. */
static void step_connect(struct test_rank *self, int round)
{
    struct test_rank brief = *self;
    void *memory = NULL;
    CHECK_OK(coll_connect(rank_daemon(self)->socket, &brief.client));
    CHECK_OK(coll_mem_alloc(brief.client, MIB, COLL_HOST, &memory));
    step_join(&brief, round);
    CHECK_OK(rank_join(&brief, "kept", NULL));
    rank_meet(self);
    coll_disconnect(brief.client);
}

static void step_reduce(struct test_rank *self, int round)
{
    int value = round;
    coll_request *request = NULL;
    coll_call call = {.size = sizeof call, .request = round % 2 ? &request : NULL};
    CHECK_OK(coll_allreduce(self->comm, &value, &value, 1, COLL_INT32, COLL_SUM, &call));
    if (request)
        CHECK_OK(coll_request_wait(request));
    CHECK(value == round * self->size);
}

static void test_join_loop(struct test_rank *self)
{
    loop_check_flat(self, step_join, 200);
}

static void test_connect_loop(struct test_rank *self)
{
    loop_check_flat(self, step_connect, 60);
}

static void test_reduction_loop(struct test_rank *self)
{
    loop_check_flat(self, step_reduce, 10000);
}

static int64_t staging_bytes(const struct test_rank *self)
{
    int64_t host = daemon_memory(rank_daemon(self), "host_bytes");
    int64_t scratch = daemon_memory(rank_daemon(self), "scratch_bytes");
    CHECK(host >= 0 && scratch >= 0);
    return host + scratch;
}

static void test_staging_is_bounded(struct test_rank *self)
{
    trial_run(self, &(struct recipe){ALLREDUCE, COLL_UINT8, .count = 8 * MIB});
    rank_meet(self);
    int64_t before = staging_bytes(self);
    rank_meet(self);
    trial_run(self, &(struct recipe){ALLREDUCE, COLL_UINT8, .count = 64 * MIB, .in_place = true});
    int64_t after = staging_bytes(self);
    CHECK_THAT(after <= before + (int64_t)(8 * MIB), "staging grew from %ld to %ld bytes", before,
               after);
}

static void test_freed_memory_is_dropped(struct test_rank *self)
{
    const struct daemon *daemon = rank_daemon(self);
    struct trial trial;
    trial_prepare(&trial, self,
                  &(struct recipe){ALLREDUCE, COLL_UINT8, .count = 32 * MIB, .in_place = true,
                                   .memory = {&memory_shared, &memory_shared}});
    CHECK_OK(trial_start(&trial));
    CHECK(daemon_memory(daemon, "host_bytes") >= (int64_t)(32 * MIB));
    rank_meet(self);
    trial_finish(&trial);
    CHECK_EVENTUALLY(daemon_memory(daemon, "host_bytes") < (int64_t)(32 * MIB));
}

/* Files show here even once they are unlinked, and other programs' files do not. */
static void test_nothing_in_dev_shm(struct test_rank *self)
{
    sweep_random(self, &host_palette, 10, 600 * KIB);
    const pid_t pids[] = {getpid(), rank_daemon(self)->pid};
    for (size_t i = 0; i < ARRAY_SIZE(pids); i++) {
        CHECK(process_count_mappings(pids[i], "memfd:") > 0);
        CHECK(process_count_mappings(pids[i], "/dev/shm") == 0);
        CHECK(process_count_fds(pids[i], "/dev/shm") == 0);
    }
    rank_meet(self);
}

/* A daemon that spins is never switched out on an idle machine, so its CPU time counts too. */
static bool daemon_sleeps(pid_t pid)
{
    int64_t switches = process_context_switches(pid);
    uint64_t used = process_cpu_time(pid);
    CHECK(switches > 0 && used > 0);
    usleep(500 * 1000);
    return process_context_switches(pid) == switches && process_cpu_time(pid) == used;
}

static void test_idle_daemon(struct test_rank *self)
{
    pid_t daemon = rank_daemon(self)->pid;
    int64_t kib = process_figure(daemon, "VmRSS");
    CHECK_THAT(kib > 0 && (!MEMORY_COUNTS || kib * 1024 < 30000000), "it holds %ld KiB", kib);
    if (SLEEP_COUNTS)
        CHECK_EVENTUALLY(daemon_sleeps(daemon));
    else
        puts("  not checked that the daemon sleeps, since TSan has a thread that does not");
}

static void test_idle_after_work(struct test_rank *self)
{
    sweep_random(self, &host_palette, 10, 100 * KIB);
    rank_meet(self);
    test_idle_daemon(self);
    rank_meet(self);
    trial_run(self, &(struct recipe){ALLREDUCE, COLL_FLOAT32, .count = 100});
}

static void needed_check(const char *name)
{
    static const char *const allowed[] = {
        "libc.so",    "libprotobuf-c.so", "ld-linux",
#ifdef COLLD_SANITIZED
        "libasan.so", "libubsan.so",      "libtsan.so",
#endif
    };
    for (size_t i = 0; i < ARRAY_SIZE(allowed); i++)
        if (strncmp(name, allowed[i], strlen(allowed[i])) == 0)
            return;
    FAIL("the library needs %s", name);
}

/* Returns how many symbols or libraries it judged. Version names are absolute symbols. */
static unsigned section_check(const char *image, const Elf64_Shdr *section, const char *strings)
{
    unsigned judged = 0;
    const void *start = image + section->sh_offset;
    for (size_t i = 0; i < section->sh_size / section->sh_entsize; i++) {
        const Elf64_Sym *symbol = (const Elf64_Sym *)start + i;
        const Elf64_Dyn *entry = (const Elf64_Dyn *)start + i;
        if (section->sh_type == SHT_DYNAMIC && entry->d_tag == DT_NEEDED) {
            needed_check(strings + entry->d_un.d_val);
            judged++;
        } else if (section->sh_type == SHT_DYNSYM && symbol->st_shndx != SHN_UNDEF &&
                   symbol->st_shndx != SHN_ABS && ELF64_ST_BIND(symbol->st_info) != STB_LOCAL) {
            const char *name = strings + symbol->st_name;
            CHECK_THAT(!strncmp(name, "coll_", 5) || !strncmp(name, "colld_", 6),
                       "the library exports %s", name);
            judged++;
        }
    }
    return judged;
}

static void test_library_surface(UNUSED struct test_rank *self)
{
    char path[PATH_MAX];
    struct stat status;
    CLEANUP(close_fd) int fd = open(process_locate(path, "lib/libcollclient.so"), O_RDONLY);
    CHECK(fd >= 0 && fstat(fd, &status) == 0);
    void *image = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
    CHECK(image != MAP_FAILED);
    const Elf64_Ehdr *header = image;
    const Elf64_Shdr *sections = (const void *)((char *)image + header->e_shoff);
    int tables = 0;
    for (const Elf64_Shdr *section = sections; section < sections + header->e_shnum; section++) {
        if (section->sh_type != SHT_DYNSYM && section->sh_type != SHT_DYNAMIC)
            continue;
        CHECK(section_check(image, section, (char *)image + sections[section->sh_link].sh_offset));
        tables++;
    }
    CHECK(tables == 2);
    munmap(image, (size_t)status.st_size);
}

static const struct test tests[] = {
    {"library-surface", test_library_surface, "a", TEST_UNJOINED},
    {"idle-daemon", test_idle_daemon, "a", TEST_UNJOINED | TEST_FRESH_DAEMONS},
    {"idle-after-work", test_idle_after_work, "AA", 0},
    {"join-loop", test_join_loop, "aa AA ab", TEST_UNJOINED},
    {"connect-loop", test_connect_loop, "aa ab", TEST_UNJOINED},
    {"reduction-loop", test_reduction_loop, "aa AA ab", 0},
    {"staging-is-bounded", test_staging_is_bounded, "aa AA ab", 0},
    {"freed-memory-is-dropped", test_freed_memory_is_dropped, "aa AA", 0},
    {"nothing-in-dev-shm", test_nothing_in_dev_shm, "aaaa aabb", 0},
    {0},
};

int main(int argc, char **argv)
{
    return tests_main(tests, argc, argv);
}
