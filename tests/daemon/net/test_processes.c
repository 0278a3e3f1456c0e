/* Peers in processes of their own, which work, die, stop or leave. */
#include "tests/daemon/net/harness.h"

#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#define CHILD_NET_COMMS 3
#define CHILD_SENDS 50 /* within its credit */
#define MIXED_PAIRS 500

enum habit { CHILD_STAYS, CHILD_LEAVES, CHILD_MIXES };

static pid_t child;
static volatile sig_atomic_t asked_to_stop;

/* It stops between polls, since inside one shm may hold a lock that its peers spin on. */
static void child_note_stop(UNUSED int signal)
{
    asked_to_stop = true;
}

static void exchange_mixed_sizes(struct end *end)
{
    static struct parcel *all[2 * MIXED_PAIRS];
    for (uint64_t i = 0; i < MIXED_PAIRS; i++) {
        size_t bytes = 1 + hash_mix(1, i) % ((uint64_t)1 << (i % 100 ? i % 18 : 23));
        all[2 * i] = send_to(end, 1 - end->self, i, bytes);
        all[2 * i + 1] = receive_from(end, 1 - end->self, i, bytes);
        harness_poll();
    }
    for (size_t i = 0; i < ARRAY_SIZE(all); i++)
        expect_delivered(all[i]);
}

/* Node 1. Offers transfers on net comm 1 and sends on net comm 0; then leaves, or polls for ever.
 */
static void child_run(int fd, enum habit habit)
{
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setenv("CMOCKA_TEST_ABORT", "1", 1);
    signal(SIGUSR1, child_note_stop);
    node_open(1, loopback());
    if (read(fd, &net_addresses[0], sizeof(net_addresses[0])) != sizeof(net_addresses[0]))
        _exit(1);
    struct end *ends[CHILD_NET_COMMS];
    for (uint64_t id = 0; id < CHILD_NET_COMMS; id++)
        ends[id] = end_open(id, 2, 1);
    char go = 0;
    if (write(fd, &net_addresses[1], sizeof(net_addresses[1])) < 0 || read(fd, &go, 1) != 1)
        _exit(1);

    if (habit == CHILD_MIXES)
        exchange_mixed_sizes(ends[2]);
    receive_from(ends[1], 0, 1, ENORMOUS);
    send_to(ends[1], 0, 5, LARGE);
    send_to(ends[1], 0, 6, ENORMOUS);
    struct parcel *last = NULL;
    for (uint64_t label = 0; label < CHILD_SENDS; label++)
        last = send_to(ends[0], 0, label, NET_EAGER_BYTES);
    expect_delivered(last);
    if (habit != CHILD_STAYS) {
        nets[1]->limits.linger_time = 20 * SECOND; /* the parent may be slow to read */
        net_close(nets[1]);
        _exit(0);
    }
    for (;;) {
        harness_poll();
        if (asked_to_stop) {
            asked_to_stop = false;
            node_freeze(1);
            raise(SIGSTOP);
            node_thaw(1);
        }
    }
}

/* Starts node 1 as a process, and opens this side's ends of its net comms. */
static void child_start(struct end *ends[CHILD_NET_COMMS], enum habit habit)
{
    int fds[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, fds), 0);
    child = fork();
    assert_true(child >= 0);
    if (child == 0)
        child_run(fds[1], habit);
    close(fds[1]);
    node_open(0, loopback());
    assert_int_equal(write(fds[0], &net_addresses[0], sizeof(net_addresses[0])),
                     sizeof(net_addresses[0]));
    assert_int_equal(read(fds[0], &net_addresses[1], sizeof(net_addresses[1])),
                     sizeof(net_addresses[1]));
    for (uint64_t id = 0; id < CHILD_NET_COMMS; id++)
        ends[id] = end_open(id, 2, 0);
    assert_int_equal(write(fds[0], "", 1), 1);
    close(fds[0]);
}

static void child_stop(void)
{
    assert_int_equal(kill(child, SIGUSR1), 0);
    assert_int_equal(waitpid(child, NULL, WUNTRACED), child);
}

static void child_kill(void)
{
    assert_int_equal(kill(child, SIGKILL), 0);
    assert_int_equal(waitpid(child, NULL, 0), child);

    char pattern[64];
    glob_t files;
    snprintf(pattern, sizeof(pattern), "/dev/shm/%d:*", child);
    if (!provider_is("shm") || glob(pattern, 0, NULL, &files))
        return;
    for (size_t i = 0; i < files.gl_pathc; i++)
        unlink(files.gl_pathv[i]);
    globfree(&files);
}

static void child_expect_success(void)
{
    int status = -1;
    poll_until(waitpid(child, &status, WNOHANG) == child);
    assert_int_equal(status, 0);
}

static void all_sizes_pass_both_ways(UNUSED void **state)
{
    struct end *ends[CHILD_NET_COMMS];
    child_start(ends, CHILD_MIXES);
    exchange_mixed_sizes(ends[2]);
    child_expect_success();
}

static void killed_peer_fails_those_who_need_it(UNUSED void **state)
{
    struct end *ends[CHILD_NET_COMMS];
    child_start(ends, CHILD_STAYS);
    expect_delivered(receive_from(ends[0], 1, CHILD_SENDS - 1, NET_EAGER_BYTES));
    child_stop();
    struct parcel *pending[] = {send_to(ends[1], 1, 1, ENORMOUS), send_to(ends[1], 1, 2, LARGE),
                                receive_from(ends[1], 1, 3, LARGE), receive_from(ends[1], 1, 4, 8)};
    bool connected = net_info(nets[0])->connected;
    if (!connected) /* so nobody refuses a call */
        nets[0]->limits.connect_time = 50 * MILLISECOND;
    settle();
    child_kill();
    node_set_heartbeat(0, QUICK_HEARTBEAT);
    for (size_t i = 0; i < ARRAY_SIZE(pending); i++) {
        expect_undelivered(pending[i]);
        assert_int_equal(ends[1]->fault_count, 1);
    }
    expect_lost(ends[1], 1, "the link ended");

    expect_delivered(receive_from(ends[0], 1, 0, NET_EAGER_BYTES));
    assert_int_equal(ends[0]->fault_count + ends[2]->fault_count, 0);
    expect_undelivered(receive_from(ends[2], 1, 1, 8));
    expect_lost(ends[2], 1, "the link ended");

    struct end *later = end_open(9, 2, 0);
    expect_undelivered(receive_from(later, 1, 1, 8));
    expect_lost(later, 1, connected ? "cannot link: Connection refused" : "cannot link: ");
}

static void leaving_peer_delivers_what_it_sent(UNUSED void **state)
{
    struct end *ends[CHILD_NET_COMMS];
    child_start(ends, CHILD_LEAVES);
    child_expect_success();
    settle();
    for (uint64_t label = 0; label < CHILD_SENDS; label++)
        expect_delivered(receive_from(ends[0], 1, label, NET_EAGER_BYTES));
    assert_int_equal(ends[0]->fault_count + ends[1]->fault_count, 0);
    expect_undelivered(receive_from(ends[0], 1, CHILD_SENDS, 8));
    expect_lost(ends[0], 1, "has closed the network");
}

static void stopped_peer_cannot_hold_a_closed_net_comm(UNUSED void **state)
{
    struct end *ends[CHILD_NET_COMMS];
    child_start(ends, CHILD_STAYS);
    expect_delivered(receive_from(ends[0], 1, CHILD_SENDS - 1, NET_EAGER_BYTES));
    child_stop();
    struct parcel *cts_sent = receive_from(ends[1], 1, 2, LARGE);
    struct parcel *bystander = receive_from(ends[2], 1, 1, 8);
    poll_until(nets[0]->threads[0].awaited.node_count > 0);
    end_close(ends[1]);
    /* Not sooner, or the link could end before the CTS has gone out. */
    nets[0]->limits.silence_time = nets[0]->limits.connect_time = 50 * MILLISECOND;
    expect_undelivered(cts_sent);
    expect_undelivered(bystander);
    expect_lost(ends[2], 1, "it has fallen silent; cannot link again");

    struct end *later = end_open(9, 2, 0);
    expect_undelivered(send_to(later, 1, 1, 8));
    expect_lost(later, 1, "cannot link: no answer in time");
    child_kill();
}

int main(UNUSED int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        bare_test(all_sizes_pass_both_ways),
        bare_test(killed_peer_fails_those_who_need_it),
        bare_test(leaving_peer_delivers_what_it_sent),
        bare_test(stopped_peer_cannot_hold_a_closed_net_comm),
    };
    harness_start(argv[1]);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
