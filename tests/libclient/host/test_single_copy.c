/* Ranks read each other's private inputs where the kernel lets them, and stage them elsewhere. */
#include "tests/support/process.h"
#include "tests/support/suite.h"
#include "tests/support/sweep.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <linux/userfaultfd.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>

static const struct recipe large = {ALLTOALL, COLL_INT32, .count = 100 * KIB};

static void reads_forbid(void)
{
    struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    CHECK(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) &&
          !syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC,
                   &(struct sock_fprog){ARRAY_SIZE(filter), filter}));
}

/* All ranks are forks of one program, so the variable has one address. */
static void anchors_start(struct test_rank *self)
{
    struct world *theirs;
    rank_meet(self);
    if (process_vm_readv(world->ranks[!self->rank].pid, &(struct iovec){&theirs, sizeof(void *)}, 1,
                         &(struct iovec){&world, sizeof(void *)}, 1, 0) < 0)
        check_skip("the kernel lets no process read another's memory");
    trial_run(self, &large);
    rank_meet(self);
}

static size_t anchors_count(void)
{
    glob_t paths;
    size_t count = 0;
    CHECK(!glob("/proc/self/task/*/comm", 0, NULL, &paths));
    for (size_t i = 0; i < paths.gl_pathc; i++) {
        char name[32] = "";
        FILE *file = fopen(paths.gl_pathv[i], "re");
        count += file && fgets(name, sizeof name, file) && !strcmp(name, "collclient-cma\n");
        if (file)
            fclose(file);
    }
    globfree(&paths);
    return count;
}

static void test_some_may_not_read(struct test_rank *self)
{
    if (self->rank == 1)
        reads_forbid();
    sweep_operations(self, &host_palette, (size_t[]){40 * KIB, 300 * KIB}, 2);
}

/* Only a rank that does read that way can notice. */
static void test_access_is_withdrawn(struct test_rank *self)
{
    char *data = calloc(1, MIB);
    anchors_start(self);
    if (self->rank == 1)
        reads_forbid();
    CHECK_FAILS(coll_broadcast(self->comm, data, data, MIB, COLL_INT8, 0, NULL), COLL_ERR_INVALID,
                "cannot read the input of rank 0");
    free(data);
}

static void test_failure_closes_the_anchor(struct test_rank *self)
{
    char *data = calloc(1, MIB);
    coll_request *request = NULL;
    anchors_start(self);
    CHECK(anchors_count() == 1);
    if (self->rank == 1)
        CHECK_OK(coll_broadcast(self->comm, data, data, MIB, COLL_INT8, 0,
                                &(coll_call){sizeof(coll_call), .request = &request}));
    rank_meet(self);
    if (self->rank == 0) {
        process_stop(world->ranks[1].pid);
        CHECK_FAILS(coll_broadcast(self->comm, data, data, MIB, COLL_INT8, 0,
                                   &(coll_call){.timeout_ms = 50}),
                    COLL_ERR_TIMEOUT, "timed out");
        CHECK_EVENTUALLY(anchors_count() == 0); /* /proc may still list a joined thread. */
        CHECK(kill(world->ranks[1].pid, SIGCONT) == 0);
    } else {
        CHECK_FAILS(coll_request_wait(request), COLL_ERR_TIMEOUT, "timed out");
    }
    free(data);
    CHECK_OK(coll_comm_repair(self->comm, NULL, NULL));
    for (int call = 0; call < 2; call++)
        trial_run(self, &large);
    CHECK_EVENTUALLY(anchors_count() == 1);
}

struct stall {
    struct test_rank *self;
    int faults;
};

/* Outlasts the second after which a stopped reader would be given up. */
static void *stall_run(void *context)
{
    struct stall *stall = context;
    struct uffd_msg fault;
    CHECK(read(stall->faults, &fault, sizeof fault) == sizeof fault);
    rank_meet(stall->self);
    usleep(1500 * 1000);
    atomic_fetch_add(&world->ranks[stall->self->rank].meetings, 1);
    close(stall->faults);
    return NULL;
}

static void test_failure_outwaits_a_read(struct test_rank *self)
{
    struct stall stall = {self, (int)syscall(SYS_userfaultfd, O_CLOEXEC)};
    if (stall.faults < 0)
        check_skip("this user may not stall the kernel's page faults");
    char *data = mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    coll_request *request;
    anchors_start(self);
    if (self->rank == 0) {
        CHECK_OK(coll_broadcast(self->comm, data, data, MIB, COLL_INT8, 0,
                                &(coll_call){sizeof(coll_call), .request = &request}));
        rank_meet(self);
        CHECK_OK(coll_comm_abort(self->comm));
        CHECK_FAILS(coll_request_wait(request), COLL_ERR_ABORTED, "aborted");
        CHECK(atomic_fetch_add(&world->ranks[0].meetings, 1) < world->ranks[1].meetings);
        close(stall.faults);
    } else {
        pthread_t thread;
        CHECK(!ioctl(stall.faults, UFFDIO_API, &(struct uffdio_api){.api = UFFD_API}) &&
              !ioctl(stall.faults, UFFDIO_REGISTER,
                     &(struct uffdio_register){.range = {(uintptr_t)data, MIB},
                                               .mode = UFFDIO_REGISTER_MODE_MISSING}) &&
              !pthread_create(&thread, NULL, stall_run, &stall));
        CHECK_FAILS(coll_broadcast(self->comm, data, data, MIB, COLL_INT8, 0, NULL),
                    COLL_ERR_ABORTED, "aborted");
        pthread_join(thread, NULL);
    }
    munmap(data, MIB);
}

static const struct test tests[] = {
    {"some-may-not-read", test_some_may_not_read, "aa aaa", 0},
    {"access-is-withdrawn", test_access_is_withdrawn, "aa", 0},
    {"failure-closes-the-anchor", test_failure_closes_the_anchor, "aa", 0},
    {"failure-outwaits-a-read", test_failure_outwaits_a_read, "aa", 0},
    {0},
};

int main(int argc, char **argv)
{
    return tests_main(tests, argc, argv);
}
