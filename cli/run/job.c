#include "cli/run/job.h"

#include "base/program.h"
#include "base/text.h"
#include "cli/run/node.h"
#include "cli/run/process.h"
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#define GRACE_SECONDS 5
#define NEVER UINT64_MAX

struct run_job {
    const struct run_options *options;
    char name[128];
    struct binding *binding;
    pid_t group;  /* the front process's, which the ranks join; 0 if this process stayed in it */
    pid_t holder; /* of that group */
    int front;    /* the pipe from the front process */
    int children; /* a signalfd for SIGCHLD */

    struct node *nodes;
    unsigned node_count, daemons_running;
    pid_t *ranks; /* 0 for one that does not run */
    unsigned ranks_running;

    int status;         /* of the first failure */
    uint64_t grace_end; /* when the ranks are killed */
    bool interrupted;   /* so the ranks' deaths are not reported */
    bool stopping;      /* the daemons were asked to exit */
};

static void job_fail(struct run_job *job, int status, uint64_t grace)
{
    if (!job->status)
        job->status = status;
    job->grace_end = min_u64(job->grace_end, clock_now() + grace);
}

static void job_signal_ranks(const struct run_job *job, int number)
{
    for (unsigned rank = 0; rank < job->options->ranks; rank++)
        if (job->ranks[rank])
            kill(job->ranks[rank], number);
}

/* --- Events --- */

static void job_rank_ended(struct run_job *job, unsigned rank, int wait_status)
{
    char how[PROCESS_END_SIZE];
    if (wait_status) {
        if (!job->interrupted)
            program_complain("rank %u (pid %d) %s", rank, job->ranks[rank],
                             process_end_describe(how, wait_status));
        job_fail(job, process_exit_status(wait_status), GRACE_SECONDS * SECOND);
    }
    job->ranks[rank] = 0;
    job->ranks_running--;
}

static void job_daemon_ended(struct run_job *job, unsigned index, int wait_status)
{
    struct node *node = &job->nodes[index];
    char how[PROCESS_END_SIZE];
    bool starting = node->notify >= 0;
    bool upgraded = !wait_status && !starting && !node_probe(node->socket);
    if ((!job->stopping && !upgraded) || (wait_status && !starting)) {
        program_complain("the daemon of node %u (pid %d) %s%s", index, node->pid,
                         process_end_describe(how, wait_status),
                         starting ? " before it was ready" : "");
        job_fail(job, EXIT_FAILURE, GRACE_SECONDS * SECOND);
    }
    node->pid = 0;
    job->daemons_running--;
}

static bool job_reap(struct run_job *job, pid_t which)
{
    int wait_status;
    pid_t pid = waitpid(which, &wait_status, WNOHANG);
    if (pid <= 0)
        return false;
    for (unsigned rank = 0; rank < job->options->ranks; rank++)
        if (job->ranks[rank] == pid)
            job_rank_ended(job, rank, wait_status);
    for (unsigned index = 0; index < job->node_count; index++)
        if (job->nodes[index].pid == pid)
            job_daemon_ended(job, index, wait_status);
    return true;
}

static void job_read_children(struct run_job *job)
{
    /* Merged SIGCHLDs name the first child to end. It is reaped first, as the likely cause. */
    struct signalfd_siginfo first;
    if (read(job->children, &first, sizeof first) == sizeof first)
        job_reap(job, (pid_t)first.ssi_pid);
    while (job_reap(job, -1))
        continue;
}

static void job_read_front(struct run_job *job)
{
    struct job_interruption interruption;
    job->interrupted = true;
    if (read(job->front, &interruption, sizeof interruption) != sizeof interruption) {
        close_fd(&job->front);
        job_fail(job, 128 + SIGKILL, 0);
        return;
    }
    if (!interruption.from_terminal)
        job_signal_ranks(job, interruption.signal);
    job_fail(job, 128 + interruption.signal, GRACE_SECONDS * SECOND);
}

/* Handles the next event, from the starting node too. Returns false once the deadline is past. */
static bool job_wait(struct run_job *job, struct node *starting, uint64_t deadline)
{
    uint64_t now = clock_now();
    if (now >= deadline)
        return false;
    struct pollfd watched[] = {{.fd = job->front, .events = POLLIN},
                               {.fd = starting ? starting->notify : -1, .events = POLLIN},
                               {.fd = job->children, .events = POLLIN}};
    struct timespec timeout = timespec_from(deadline - now);
    ppoll(watched, ARRAY_SIZE(watched), deadline == NEVER ? NULL : &timeout, NULL);
    if (watched[0].revents)
        job_read_front(job);
    if (starting && watched[1].revents)
        node_read_notification(starting);
    if (watched[2].revents)
        job_read_children(job);
    return true;
}

/* --- Daemons --- */

static bool job_start_daemons(struct run_job *job, const char *folder)
{
    unsigned count = job->options->nodes, seconds = job->options->startup_seconds;
    if (count > 1 && !node_folder_add_key(folder))
        return false;
    for (unsigned index = 0; index < count; index++, job->daemons_running++)
        if (!node_start(&job->nodes[index], folder, index, job->options))
            return false;
    uint64_t deadline = clock_now() + seconds * SECOND;
    for (unsigned index = 0; index < count; index++)
        while (!job->status && job->nodes[index].notify >= 0)
            if (!job_wait(job, &job->nodes[index], deadline))
                return program_fail("the daemon of node %u was not ready after %u s", index,
                                    seconds);
    if (!job->status && count > 1 && !job->nodes[0].address[0])
        return program_fail("the daemon of node 0 did not say where it listens");
    return !job->status;
}

static void job_stop_daemons(struct run_job *job)
{
    job_read_children(job);
    job->stopping = true;
    for (unsigned index = 0; index < job->node_count; index++) {
        const struct node *node = &job->nodes[index];
        if (node->pid) {
            /* In this order: a later SIGCONT would cancel the stop that LeakSanitizer awaits. */
            kill(node->pid, SIGCONT);
            kill(node->pid, node->notify >= 0 ? SIGKILL : SIGTERM);
        }
    }
    uint64_t deadline = clock_now() + GRACE_SECONDS * SECOND;
    while (job->daemons_running && job_wait(job, NULL, deadline))
        continue;
    if (job->daemons_running) {
        program_complain("killing a daemon that ignored SIGTERM for %d s", GRACE_SECONDS);
        job_fail(job, EXIT_FAILURE, 0);
    }
}

/* --- Ranks --- */

struct rank_context {
    const struct run_job *job;
    unsigned rank;
};

static void environment_set_number(const char *name, uint64_t value)
{
    char text[24];
    snprintf(text, sizeof text, "%" PRIu64, value);
    setenv(name, text, 1);
}

/* After the others, since a sanitizer's runtime must come first. */
static void environment_preload(const char *library)
{
    const char *others = getenv("LD_PRELOAD");
    CLEANUP(free_pointer) char *all = NULL;
    bool joined = others && *others && asprintf(&all, "%s:%s", others, library) >= 0;
    setenv("LD_PRELOAD", joined ? all : library, 1);
}

static void rank_prepare(const void *argument)
{
    const struct rank_context *context = argument;
    const struct run_job *job = context->job;
    uint64_t rank = context->rank, size = job->options->ranks;
    uint64_t node = rank * job->node_count / size;
    setenv("COLLD_SOCKET", job->nodes[node].socket, 1);
    setenv("COLL_JOB", job->name, 1);
    environment_set_number("COLL_RANK", rank);
    environment_set_number("COLL_SIZE", size);
    environment_set_number("COLL_NODE", node);
    environment_set_number("COLL_LOCAL_RANK", rank - divide_up(node * size, job->node_count));
    unsetenv("COLL_COORDINATOR"); /* It would override the one in the job's name. */
    if (*job->options->nccl)
        environment_preload(job->options->nccl);
    if (job->group)
        setpgid(0, job->group);
    binding_apply(job->binding, context->rank);
}

static void job_choose_name(struct run_job *job)
{
    /* A pid alone is not unique among containers that share a daemon. */
    uint64_t nonce;
    if (getrandom(&nonce, sizeof nonce, GRND_NONBLOCK) != sizeof nonce)
        nonce = hash_mix(clock_now(), (uint64_t)getpid());
    text_append(job->name, sizeof job->name, "run-%012" PRIx64, nonce >> 16);
    if (job->node_count > 1)
        text_append(job->name, sizeof job->name, "@%s", job->nodes[0].address);
}

static void job_start_ranks(struct run_job *job)
{
    job_choose_name(job);
    for (unsigned rank = 0; rank < job->options->ranks; rank++, job->ranks_running++) {
        struct rank_context context = {job, rank};
        pid_t pid = process_start(&(struct process_spec){.command = job->options->command,
                                                         .orphan_signal = SIGKILL,
                                                         .keeps_stdin = rank == 0,
                                                         .prepare = rank_prepare,
                                                         .context = &context});
        if (pid < 0) {
            job_fail(job, errno == ENOENT ? 127 : 126, 0);
            program_complain("cannot run %s as rank %u: %s", job->options->command[0], rank,
                             strerror(errno));
            job->interrupted = true;
            return;
        }
        job->ranks[rank] = pid;
    }
}

static void job_await_ranks(struct run_job *job)
{
    while (job->ranks_running && job_wait(job, NULL, job->grace_end))
        continue;
    if (!job->ranks_running)
        return;
    CLEANUP(free_pointer) uint32_t *late = calloc(job->ranks_running, sizeof *late);
    size_t count = 0;
    for (unsigned rank = 0; late && rank < job->options->ranks; rank++)
        if (job->ranks[rank])
            late[count++] = rank;
    char names[256] = "";
    text_append_ranks(names, sizeof names, late, count);
    program_complain("killing %s, still running", names);
    job->interrupted = true;
    job_signal_ranks(job, SIGKILL);
}

/* --- The job --- */

static void job_release(struct run_job *job)
{
    for (unsigned index = 0; job->nodes && index < job->node_count; index++)
        close_fd(&job->nodes[index].notify);
    free(job->nodes);
    free(job->ranks);
    binding_free(job->binding);
    close_fd(&job->children);
    close_fd(&job->front);
}

static bool job_prepare(struct run_job *job)
{
    const struct run_options *options = job->options;
    job->node_count = options->nodes ? options->nodes : 1;
    job->nodes = calloc(job->node_count, sizeof *job->nodes);
    for (unsigned index = 0; job->nodes && index < job->node_count; index++)
        job->nodes[index].notify = -1;
    job->ranks = calloc(options->ranks, sizeof *job->ranks);
    if (!job->nodes || !job->ranks)
        return program_fail("out of memory");
    if (!options->nodes)
        text_append(job->nodes[0].socket, SOCKET_PATH_SIZE, "%s", options->socket);

    sigset_t child;
    sigemptyset(&child);
    sigaddset(&child, SIGCHLD);
    job->children = signalfd(-1, &child, SFD_NONBLOCK | SFD_CLOEXEC);
    if (job->children < 0 || prctl(PR_SET_CHILD_SUBREAPER, 1) < 0)
        return program_fail("cannot watch child processes: %s", strerror(errno));

    /* Leave the process group, to outlive a SIGKILL sent to it. getpgrp() gives 0 for a group
     * outside the pid namespace. */
    job->group = getpgrp();
    if (job->group) {
        setpgid(0, 0);
        job->holder = process_hold_group(job->group);
    }
    return binding_new(options->binding, options->ranks, &job->binding);
}

int job_run(const struct run_options *options, const char *folder, int front)
{
    CLEANUP(job_release)
    struct run_job job = {.options = options, .front = front, .children = -1, .grace_end = NEVER};
    if (job_prepare(&job) && job_start_daemons(&job, folder)) {
        job_start_ranks(&job);
        job_await_ranks(&job);
    } else {
        job_fail(&job, EXIT_FAILURE, 0);
    }
    job_stop_daemons(&job);
    process_kill_descendants(&(struct process_list){1, {job.holder}});
    process_release_group(job.holder);
    process_kill_descendants(NULL);
    return job.status;
}
