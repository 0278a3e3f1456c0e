#include "tests/chaos/round.h"

#include "tests/chaos/link_faults.h"

#include <signal.h>
#include <string.h>

#define LONG_TIMEOUT_MS 20000
#define SHORT_TIMEOUT_MS 700
#define LONGEST_PAUSE_US (100 * 1000)
/* Longer than a failed call waits for the network to let go. */
#define LONGEST_STALL_US (1400 * 1000)
/* For a write that is on its way to land. */
#define LANDING_US (100 * 1000)
#define LONGEST_UPGRADE_US (150 * 1000)
/* A job that repairs may need the fault to end, so the fault lasts this long at most. */
#define LONGEST_OUTAGE (2500 * MILLISECOND)
#define STEPS_TO_SETTLE 3
#define SETTLE_WITHIN (60 * SECOND)

struct round {
    const struct cluster *cluster;
    struct shared_state *shared;
    uint64_t random;
    int coordinator, victim, node; /* the victim's, unless the fault chooses another */
    unsigned everyone, killed, frozen;
    unsigned excluded; /* these and the others must not share a communicator */
    unsigned expected; /* exactly these must go on, unless it is left open */
    bool open;
    bool flawless; /* no call may fail */
    uint64_t struck;
    pid_t retired[NODES]; /* they must end with the job */
    bool striking;
};

// NOLINTBEGIN(bugprone-macro-parentheses): process is a declarator
#define for_each_process(round, process)                                                           \
    for (struct rank_process *process = (round)->shared->processes;                                \
         (process) < (round)->shared->processes + (round)->shared->count; (process)++)
// NOLINTEND(bugprone-macro-parentheses)

static unsigned process_bit(const struct round *round, const struct rank_process *process)
{
    return 1U << (process - round->shared->processes);
}

static _Noreturn void round_fail(const struct round *round, const char *why)
{
    printf("coordinator %c, victim %d or node %c, expected to go on: %#x\n",
           'a' + round->coordinator, round->victim, 'a' + round->node, round->expected);
    for_each_process(round, process)
        printf("  process %d on %c: %s, communicator %#x, %u steps, %s%s\n",
               (int)(process - round->shared->processes), 'a' + process->node,
               process->finished ? "finished" : (process->pid ? "runs" : "ended"),
               process->comm_processes, process->steps, process->case_text, process->error_log);
    FAIL("%s", why);
}

/* A job of one node moves to the second, whose daemon may be killed. */
static void round_add_spares(struct round *round, uint64_t nodes)
{
    struct shared_state *shared = round->shared;
    shared->count += SPARES;
    for (int index = nodes == 1 ? 0 : shared->size; index < shared->count; index++) {
        shared->processes[index].node = nodes == 1 ? 1 : (int)random_below(&round->random, nodes);
        shared->processes[index].daemon_lane = shared->processes[0].daemon_lane;
    }
}

static void round_cast(struct round *round, enum fault_kind kind, uint64_t seed)
{
    struct shared_state *shared = round->shared;
    bool plain = kind == NO_FAULT;
    shared->size = plain ? NODES : 3 + (int)random_below(&round->random, MAX_JOB_SIZE - 2);
    round->coordinator = (int)(plain ? seed : random_below(&round->random, NODES));
    round->everyone = round->expected = (1U << shared->size) - 1;
    memset(shared->processes, 0, sizeof shared->processes);
    uint64_t nodes = plain || random_below(&round->random, 6) ? NODES : 1;
    nodes = plain || !round->cluster->one_node ? nodes : 1;
    bool daemon_lane = !random_below(&round->random, 3);
    /* Only in the direct lane do ranks use each other's memory, and do without a daemon. */
    if (kind == STALL_RANK || kind == CRASH_DAEMON) {
        nodes = 1;
        daemon_lane = false;
    }
    for (int index = 0; index < shared->size; index++) {
        shared->processes[index].node = plain ? index : (int)random_below(&round->random, nodes);
        shared->processes[index].daemon_lane = daemon_lane;
    }
    for (int index = 0; index < shared->size && round->cluster->has_rails; index++)
        if (kind == FAILOVER || (kind == LINKS && index < 2))
            shared->processes[index].node = (round->coordinator + index % 2) % NODES;
    for (int index = 0; index < shared->size && kind == CRASH_DAEMON; index++)
        shared->processes[index].node = 1;
    shared->count = shared->size;
    shared->repairs = round->cluster->repairs && !plain;
    shared->epoch = 0;
    memset(shared->epoch_processes, 0, sizeof shared->epoch_processes);
    if (shared->repairs)
        round_add_spares(round, nodes);
    round->victim = (int)random_below(&round->random, (uint64_t)shared->size);
    round->node = shared->processes[round->victim].node;
    if ((kind == KILL_DAEMON || (kind >= UPGRADE && !plain)) && round->node == 0)
        round->node = round->coordinator ? round->coordinator : 1;
    if (kind == RESET_CONTROL && round->node == round->coordinator)
        round->coordinator = (round->node + 1) % NODES;
    snprintf(shared->name, sizeof shared->name, "chaos-%llx@%s", (unsigned long long)seed,
             cluster_address(round->cluster, round->coordinator));
    if (nodes == 1 && shared->repairs && (round->cluster->one_node || seed % 2))
        *strchr(shared->name, '@') = '\0';
    shared->seed = random_next(&round->random);
    shared->timeout_ms = LONG_TIMEOUT_MS;
    shared->join_timeout_ms = kind == KILL_JOINING_RANK ? SHORT_TIMEOUT_MS : LONG_TIMEOUT_MS;
    shared->finish = shared->dismiss = false;
    shared->busy = kind == STALL_RANK || kind == STALL_DAEMON || kind == STALL_LINK;
    shared->impatient = kind == STALL_DAEMON;
    for (int index = 0; index < shared->count; index++) {
        pid_t pid = process_fork();
        if (!pid)
            rank_process_run(shared, index);
        shared->processes[index].pid = pid;
    }
}

static void round_reap(struct round *round)
{
    for_each_process(round, process) {
        int status = process->pid ? process_wait(process->pid, 0) : PROCESS_RUNNING;
        if (status == PROCESS_RUNNING)
            continue;
        process->pid = 0;
        if (status && !(round->killed & process_bit(round, process)))
            round_fail(round, process_fate(status));
    }
}

static bool round_is_whole(const struct round *round)
{
    for_each_process(round, process)
        if (!process->pid || process->idle)
            return false;
    return true;
}

/* To an impatient job, a busy machine can stall a daemon before the round does. */
static bool round_stalled_early(const struct round *round)
{
    for_each_process(round, process)
        if (round->shared->impatient && (strstr(process->error_log, "does not answer") ||
                                         strstr(process->error_log, "has stopped answering")))
            return true;
    return false;
}

/* Whether all ranks of the latest epoch are at work, or nobody is left to repair anything. */
static bool repairs_have_settled(const struct round *round, unsigned *goal, unsigned *goal_epoch)
{
    const struct shared_state *shared = round->shared;
    unsigned epoch = shared->epoch, members = shared->epoch_processes[epoch];
    bool whole = epoch > (round->excluded && round->striking) && !(members & round->killed);
    bool lost = true;
    for_each_process(round, process) {
        unsigned *steps = &goal[process - shared->processes];
        if (epoch != *goal_epoch)
            *steps = process->steps + (shared->busy ? 2 : STEPS_TO_SETTLE);
        if (members & process_bit(round, process))
            whole &= process->steps >= *steps;
        else if (!round->struck)
            whole &= process->spare;
        lost &= !process->pid || (!shared->dismiss && (process->spare || process->idle));
    }
    *goal_epoch = epoch;
    return lost || (whole && !shared->finish);
}

static void round_settle_repairs(struct round *round)
{
    unsigned goal[MAX_JOB_SIZE + SPARES] = {0}, goal_epoch = 0;
    uint64_t deadline =
        clock_now() +
        (round->striking ? random_below(&round->random, LONGEST_OUTAGE) : SETTLE_WITHIN);
    /* A spare that has just been taken may not have said so yet. */
    for (int calm = 0; calm < (round->struck ? 10 : 1); usleep(1000)) {
        round_reap(round);
        calm = repairs_have_settled(round, goal, &goal_epoch) ? calm + 1 : 0;
        if (clock_now() > deadline && round->striking)
            return;
        if (clock_now() > deadline)
            round_fail(round, "a process hangs");
    }
}

/* Waits until each process that can has ended, or unless the job is to finish, is at work again. */
static void round_settle(struct round *round)
{
    if (round->shared->repairs) {
        round_settle_repairs(round);
        return;
    }
    unsigned goal[MAX_JOB_SIZE] = {0};
    for (uint64_t deadline = clock_now() + SETTLE_WITHIN;; usleep(1000)) {
        bool settled = true;
        round_reap(round);
        for_each_process(round, process) {
            unsigned *steps = &goal[process - round->shared->processes],
                     comm_processes = process->comm_processes;
            bool rid =
                comm_processes && !(comm_processes & round->killed) &&
                (!(comm_processes & round->excluded) || !(comm_processes & ~round->excluded));
            if (!rid || !*steps)
                *steps = process->steps + (round->shared->busy ? 1 : STEPS_TO_SETTLE);
            settled &= !process->pid || (process->idle && !round->shared->dismiss) ||
                       (round->frozen & process_bit(round, process)) ||
                       (!round->shared->finish && process->steps >= *steps &&
                        (!round->excluded || process->errors));
        }
        if (settled || (!round->struck && !round_is_whole(round)))
            return;
        if (clock_now() > deadline)
            round_fail(round, "a process hangs");
    }
}

static unsigned round_processes_on(const struct round *round, int node)
{
    unsigned processes = 0;
    for_each_process(round, process)
        processes |= process->node == node ? process_bit(round, process) : 0;
    return processes & round->everyone;
}

/* The side if it has a quorum among all processes, else nobody. */
static unsigned round_quorum(const struct round *round, unsigned side)
{
    return 2 * __builtin_popcount(side) + (int)(side & 1) > round->shared->size ? side : 0;
}

static void signal_send(pid_t pid, int number)
{
    CHECK(pid > 0 && kill(pid, number) == 0);
}

static void round_kill(struct round *round, int index)
{
    round->killed |= 1U << index;
    round->expected &= ~round->killed;
    signal_send(round->shared->processes[index].pid, SIGKILL);
}

static void round_doze(struct round *round, uint64_t most_us)
{
    usleep((useconds_t)random_below(&round->random, most_us));
}

static void round_pause(struct round *round, pid_t pid)
{
    signal_send(pid, SIGSTOP);
    round_doze(round, LONGEST_PAUSE_US);
    signal_send(pid, SIGCONT);
}

/* The ranks of the node are apart from the rest. Returns the others. */
static unsigned round_part(struct round *round)
{
    unsigned apart = round_processes_on(round, round->node);
    round->excluded = apart != round->everyone ? apart : 0;
    round->flawless = !apart;
    return round->everyone & ~apart;
}

/* A kill may strike while ranks attach, and one of them may be stopped throughout. */
static void round_crash_daemon(struct round *round)
{
    pid_t late = round->shared->processes[round->victim].pid;
    if (random_below(&round->random, 2))
        signal_send(late, SIGSTOP);
    for (uint64_t left = 1 + random_below(&round->random, 4); left; left--) {
        process_kill(round->shared->daemons[round->node].pid);
        round_doze(round, 10000);
        cluster_start(round->cluster, round->node);
        round_doze(round, 10000);
    }
    signal_send(late, SIGCONT);
    round->flawless = true;
}

static void round_kill_daemon(struct round *round)
{
    if (round_processes_on(round, round->node) == round->everyone &&
        !round->shared->processes[0].daemon_lane) {
        round_crash_daemon(round);
        return;
    }
    process_kill(round->shared->daemons[round->node].pid);
    unsigned others = round_part(round);
    round->expected = round->shared->repairs ? round->everyone : round_quorum(round, others);
    round->frozen = round->everyone & ~others;
    round_settle(round);
    cluster_start(round->cluster, round->node);
}

static void round_stop_rank(struct round *round)
{
    pid_t pid = round->shared->processes[round->victim].pid;
    signal_send(pid, SIGSTOP);
    round->frozen = round->excluded = 1U << round->victim;
    round->expected &= ~round->frozen;
    round_settle(round);
    signal_send(pid, SIGCONT);
}

static void round_stop_daemon(struct round *round)
{
    pid_t pid = round->shared->daemons[round->node].pid;
    signal_send(pid, SIGSTOP);
    round->expected = round_quorum(round, round_part(round));
    round->excluded = round_processes_on(round, round->node);
    round_settle(round);
    signal_send(pid, SIGCONT);
}

static void round_cut(struct round *round)
{
    cluster_link(round->node, false);
    unsigned others = round_part(round);
    round->expected = round_quorum(round, others) | round_quorum(round, round->everyone & ~others);
    round_settle(round);
    cluster_link(round->node, true);
}

/* Whether the daemons give up is a matter of chance, and of TCP's back-off. */
static void round_cut_briefly(struct round *round, uint64_t least_us, uint64_t spread_us)
{
    cluster_link(round->node, false);
    usleep((useconds_t)least_us);
    round_doze(round, spread_us);
    cluster_link(round->node, true);
    round->open = true;
}

static void round_signal_node(const struct round *round, int number)
{
    signal_send(round->shared->daemons[round->node].pid, number);
    for_each_process(round, process)
        if (process->node == round->node)
            signal_send(process->pid, number);
}

static void round_freeze(struct round *round)
{
    cluster_link(round->node, false);
    round_signal_node(round, SIGSTOP);
    unsigned others = round_part(round);
    round->frozen = round->everyone & ~others;
    round->expected = round_quorum(round, others);
    round->open = !round->expected;
    round->excluded = others ? round->excluded : 0; /* Alone, it may be back before it is missed. */
    round_settle(round);
    cluster_link(round->node, true);
    round_signal_node(round, SIGCONT);
}

/* Connections end though both daemons live. */
static void round_reset(struct round *round, bool control)
{
    int ends[] = {round->node, round->coordinator};
    if (!control)
        ends[1] = (round->node + 1 + (int)random_below(&round->random, NODES - 1)) % NODES;
    uint64_t first = random_below(&round->random, 2);
    cluster_reset(round->cluster, ends[first], ends[!first], control);
    round->flawless = control;
}

/* Its ranks give up, and reuse their buffers, while the other nodes still wait for it. */
static void round_stall_daemon(struct round *round)
{
    pid_t pid = round->shared->daemons[round->node].pid;
    signal_send(pid, SIGSTOP);
    round->frozen = round->everyone & ~round_processes_on(round, round->node);
    usleep(PEER_TIMEOUT_MS * 500);
    if (random_below(&round->random, 2)) /* or for as long as they take */
        round_settle(round);
    signal_send(pid, SIGCONT);
    round->open = true;
}

static void round_stall_link(struct round *round)
{
    cluster_throttle(true);
    round_doze(round, LONGEST_PAUSE_US);
    round_kill(round, round->victim);
    usleep(LONGEST_STALL_US);
    cluster_throttle(false);
    round->open = true;
}

static void round_await_progress(void *context)
{
    struct round *round = context;
    round_settle(round);
    for_each_process(round, process)
        if (process->errors || !process->pid)
            round_fail(round, "a call failed");
}

static void round_upgrade(struct round *round, enum fault_kind kind)
{
    pid_t commands[NODES] = {0};
    bool both = kind != UPGRADE_AND_KILL_DAEMON && random_below(&round->random, 2);
    for (int node = 1; node < NODES; node++) {
        if (both || node == round->node) {
            round->retired[node] = round->shared->daemons[node].pid;
            commands[node] = cluster_upgrade(round->cluster, node);
        }
    }
    round_doze(round, LONGEST_UPGRADE_US);
    round->flawless = kind == UPGRADE;
    if (kind == UPGRADE_AND_KILL_RANK)
        round_kill(round, round->victim);
    for (int node = 1; kind != UPGRADE_AND_KILL_DAEMON && node < NODES; node++)
        CHECK(!commands[node] || cluster_await_upgrade(round->cluster, node, commands[node]));
    if (kind != UPGRADE_AND_KILL_DAEMON)
        return;
    process_kill(round->retired[round->node]);
    round->retired[round->node] = 0;
    round->expected = round_part(round);
    round->open = true; /* Without a quorum, that depends on how soon a successor vouches. */
    if (cluster_await_upgrade(round->cluster, round->node, commands[round->node]))
        return;
    cluster_start(round->cluster, round->node);
}

static void round_strike(struct round *round, enum fault_kind kind)
{
    round->struck = clock_now();
    round->striking = true;
    switch (kind) {
    case KILL_RANK:
    case KILL_JOINING_RANK:
        round_kill(round, round->victim);
        round->open = kind == KILL_JOINING_RANK;
        break;
    case KILL_TWO_RANKS:
        round_kill(round, round->victim);
        round_doze(round, 4000);
        round_kill(round, (round->victim + 1) % round->shared->size);
        break;
    case KILL_DAEMON:
    case CRASH_DAEMON:
        round_kill_daemon(round);
        break;
    case PAUSE_RANK:
        round_pause(round, round->shared->processes[round->victim].pid);
        break;
    case PAUSE_DAEMON:
        round_pause(round, round->shared->daemons[round->node].pid);
        break;
    case PAUSE_LINK:
        round_cut_briefly(round, 0, LONGEST_PAUSE_US);
        break;
    case STOP_RANK:
    case STALL_RANK:
        round_stop_rank(round);
        break;
    case STOP_DAEMON:
        round_stop_daemon(round);
        break;
    case CUT_LINK:
        round_cut(round);
        break;
    case FREEZE_NODE:
        round_freeze(round);
        break;
    case FLAP_LINK:
        round_cut_briefly(round, PEER_TIMEOUT_MS * 800, PEER_TIMEOUT_MS * 600);
        break;
    case RESET_CONTROL:
    case RESET_DATA:
        round_reset(round, kind == RESET_CONTROL);
        break;
    case STALL_DAEMON:
        round_stall_daemon(round);
        break;
    case STALL_LINK:
        round_stall_link(round);
        break;
    case LINKS:
    case FAILOVER:
        (kind == LINKS ? link_faults_play : link_faults_time_failover)(
            &(struct link_job){round->cluster, &round->random, round_await_progress, round});
        round->flawless = true;
        break;
    case UPGRADE:
    case UPGRADE_AND_KILL_RANK:
    case UPGRADE_AND_KILL_DAEMON:
        round_upgrade(round, kind);
        break;
    case NO_FAULT:
        break;
    }
    round->frozen = 0;
    round->striking = false;
}

/* This one often meets the repair of the first. Two faults may well leave no quorum. */
static void round_strike_again(struct round *round)
{
    static const enum fault_kind kinds[] = {
        KILL_RANK,    KILL_RANK, KILL_DAEMON,           KILL_DAEMON,
        PAUSE_DAEMON, UPGRADE,   UPGRADE_AND_KILL_RANK, UPGRADE_AND_KILL_DAEMON};
    enum fault_kind kind = kinds[random_below(&round->random, ARRAY_SIZE(kinds))];
    do
        round->victim = (int)random_below(&round->random, (uint64_t)round->shared->count);
    while (round->killed & 1U << round->victim);
    round->node = 1 + (int)random_below(&round->random, NODES - 1);
    round_doze(round, 1000U << random_below(&round->random, 6));
    round_strike(round, kind);
    round->open = true;
    round->flawless = false;
}

/* With spares, a job that keeps a quorum must get all its ranks back. */
static void round_judge_repairs(const struct round *round, unsigned finished)
{
    if (!round->open && round->expected && __builtin_popcount(finished) != round->shared->size)
        round_fail(round, "the job was not repaired");
}

/* Those who finish must be one communicator, which is the rule for partitions. */
static struct round_result round_judge(const struct round *round)
{
    struct round_result result = {0};
    unsigned finished = 0;
    uint64_t learnt = 0, shrunk = 0;
    for_each_process(round, process) {
        result.steps += process->steps;
        result.errors += process->errors;
        if (!process->finished)
            continue;
        finished |= process_bit(round, process);
        learnt = max_u64(learnt, process->learnt);
        shrunk = max_u64(shrunk, process->shrunk);
    }
    for_each_process(round, process)
        if (process->finished && process->comm_processes != finished)
            round_fail(round, "two parts of the job went on");
    if (round->shared->repairs)
        round_judge_repairs(round, finished);
    else if (!round->open && finished != round->expected)
        round_fail(round, "the wrong processes went on");
    if (round->flawless && result.errors)
        round_fail(round, "a call failed");
    result.went_on = finished;
    if (learnt > round->struck && shrunk > learnt) {
        result.to_learn = learnt - round->struck;
        result.to_shrink = shrunk - learnt;
    }
    return result;
}

struct round_result round_run(const struct cluster *cluster, enum fault_kind kind, uint64_t seed)
{
    /* The seeds of rounds are themselves a sequence of random_next(), which this must not share. */
    struct round round = {.cluster = cluster, .shared = cluster->shared, .random = ~seed};
    round_cast(&round, kind, seed);
    if (kind != KILL_JOINING_RANK && !(kind == UPGRADE && seed % 2))
        round_settle(&round);
    if (kind == STOP_RANK || kind == STALL_RANK) {
        round.shared->timeout_ms = SHORT_TIMEOUT_MS;
        round_settle(&round);
    }
    if (!round_is_whole(&round) && !round_stalled_early(&round))
        round_fail(&round, "a process ended before the fault");
    round_doze(&round, round.shared->busy ? 50000 : 5000);
    round_strike(&round, kind);
    if (round.shared->repairs && cluster->hasty && random_below(&round.random, 2))
        round_strike_again(&round);
    round_settle(&round);
    round.shared->finish = true;
    round_settle(&round);
    usleep(round.shared->busy ? LANDING_US : 0);
    round.shared->dismiss = true;
    round_settle(&round);
    for (int node = 0; node < NODES; node++)
        CHECK(!round.retired[node] || process_wait(round.retired[node], SETTLE_WITHIN) == 0);
    cluster_check_empty(cluster);
    cluster_await_links(cluster);
    return round_judge(&round);
}
