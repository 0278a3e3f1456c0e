/*
 * The engine polls only the engine comms that are awake. One that has had nothing to do for a while
 * is parked: its shm segment then tells the ranks to ring the doorbell. When all are parked the
 * thread sleeps, so idle communicators cost nothing. A GPU cannot ring a doorbell, so an engine
 * comm that waits for one stays awake, and the thread only naps, for a fraction of the time that it
 * has already waited.
 *
 * The thread is shared by deficit round robin over the bytes that it reads and writes. In each
 * pass, every user may spend one whole turn, and its engine comms take turns at that. Of those that
 * used up their last turn, the one with the greatest weight gets a whole turn and the others a part
 * of one. So no weight, no size of message and no number of communicators makes a pass long.
 */
#include "daemon/engine/engine.h"

#include "base/backoff.h"
#include "daemon/device/gpu.h"
#include "daemon/device/scratch.h"
#include "daemon/engine/operation/operation.h"
#include "daemon/engine/progress.h"
#include "daemon/engine/state/thread.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/prctl.h>

#define TURN_BYTES ((int64_t)(512 * KIB))
#define TURNS_PER_PASS 64 /* of one user, however little they move */
#define LEAST_COST (TURN_BYTES / TURNS_PER_PASS)
#define SWEEP_INTERVAL (20 * MICROSECOND)
#define IDLE_BEFORE_PARKING (1300 * MICROSECOND)
#define MAIL_TIME (50 * MICROSECOND) /* of one pass */
#define NAP_FRACTION 16
#define SHORTEST_NAP (100 * MICROSECOND)
#define LONGEST_NAP (1 * MILLISECOND)

static struct {
    pthread_t thread;
    struct net *offered_net;
    uint64_t pass, now, swept;
    uint64_t restless_until; /* the pass by which all have had a turn since the thread slept */
    bool stopping;
} engine;

void engine_post(struct message *message, void (*run)(struct message *))
{
    mailbox_post(&engine_thread.mailbox, message, run);
}

void engine_tell_control(struct message *message, void (*run)(struct message *))
{
    mailbox_post(engine_thread.control, message, run);
}

struct net *engine_net(void)
{
    return engine_thread.net;
}

/* Returns false if the engine comm turned out to have work. */
static bool engine_park(struct engine_comm *comm)
{
    if (comm->schedule.polling)
        return true;
    atomic_store(&comm->shm->header->daemon_asleep, 1);
    atomic_thread_fence(memory_order_seq_cst);
    enum comm_progress progress = engine_comm_progress(comm);
    if (progress == PROGRESS_CLOSED)
        return false;
    if (progress == PROGRESS_SOME || comm->schedule.polling) {
        atomic_store(&comm->shm->header->daemon_asleep, 0);
        comm->schedule.idle_since = 0;
        return false;
    }
    engine_thread.parked++;
    list_remove(&comm->schedule.in_awake);
    return true;
}

static void engine_answer_doorbells(void)
{
    struct epoll_event events[64];
    int count = epoll_wait(engine_thread.doorbells, events, ARRAY_SIZE(events), 0);
    for (int i = 0; i < count; i++)
        engine_thread_wake(events[i].data.ptr);
}

/* While some engine comms keep the engine busy, the others must still be woken. */
static void engine_sweep(void)
{
    if (engine.now - engine.swept < SWEEP_INTERVAL)
        return;
    engine.swept = engine.now;
    if (engine_thread.parked)
        engine_answer_doorbells();
    scratch_trim(engine.now);
}

static void account_note_weight(struct account *account, const struct rank_map *rank_map,
                                bool is_busy)
{
    if (is_busy && rank_map->weight >= account->engine.heaviest) {
        account->engine.heaviest = rank_map->weight;
        account->engine.heaviest_id = rank_map->id;
    } else if (account->engine.heaviest_id == rank_map->id) {
        account->engine.heaviest = 0;
    }
}

static bool engine_give_turn(struct engine_comm *comm, struct account *account)
{
    uint32_t weight = comm->rank_map->weight, heaviest = account->engine.heaviest;
    comm->schedule.allowance += weight >= heaviest ? TURN_BYTES : TURN_BYTES * weight / heaviest;
    comm->schedule.allowance =
        comm->schedule.allowance < TURN_BYTES ? comm->schedule.allowance : TURN_BYTES;
    int64_t before = comm->schedule.allowance;
    account->engine.allowance -= LEAST_COST;
    enum comm_progress progress = engine_comm_progress(comm);
    /* A round that ended within the turn leaves some of it for the next round. */
    if (progress == PROGRESS_SOME && comm->schedule.allowance > 0 &&
        comm->schedule.allowance < before)
        progress = engine_comm_progress(comm) == PROGRESS_CLOSED ? PROGRESS_CLOSED : PROGRESS_SOME;
    if (progress == PROGRESS_CLOSED)
        return true;
    account->engine.allowance -= before - comm->schedule.allowance;
    account_note_weight(account, comm->rank_map, comm->schedule.allowance <= 0);
    bool moved = progress == PROGRESS_SOME || comm->schedule.allowance <= 0;
    if (moved || !comm->schedule.idle_since)
        comm->schedule.idle_since = engine.now;
    else if (engine.now - comm->schedule.idle_since > IDLE_BEFORE_PARKING)
        return !engine_park(comm);
    return moved;
}

/* Whether the user has any of this pass left. What it overdraws comes off its next. */
static bool account_may_go_on(struct account *account)
{
    if (account->engine.pass != engine.pass) {
        account->engine.pass = engine.pass;
        account->engine.allowance =
            TURN_BYTES + (account->engine.allowance < 0 ? account->engine.allowance : 0);
    }
    return account->engine.allowance > 0;
}

/* Those that had a turn go to the back, so that those that were passed over come first next time.
 */
static bool engine_pass(void)
{
    bool moved = false;
    struct list served;
    list_init(&served);
    engine.pass++;
    list_for_each(struct engine_comm, comm, &engine_thread.awake, schedule.in_awake) {
        if (!account_may_go_on(comm->schedule.account)) {
            moved |= comm->schedule.allowance <= 0; /* It has work, and must not be parked. */
            continue;
        }
        list_remove(&comm->schedule.in_awake);
        list_append(&served, &comm->schedule.in_awake);
        moved |= engine_give_turn(comm, comm->schedule.account);
    }
    list_splice(&engine_thread.awake, &served);
    return moved;
}

static bool engine_work(void)
{
    bool moved = mailbox_drain(&engine_thread.mailbox, MAIL_TIME);
    moved |= engine_pass();
    moved |= gpus_poll();
    return (engine_thread.net && net_poll(engine_thread.net)) || moved;
}

static void engine_sleep(uint64_t now, uint64_t idle)
{
    bool quiet = true;
    list_for_each(struct engine_comm, comm, &engine_thread.awake, schedule.in_awake)
        quiet &= engine_park(comm);
    uint64_t trim = scratch_trim(now);
    uint64_t timeout = trim == UINT64_MAX ? UINT64_MAX : trim - now;
    if (!list_empty(&engine_thread.awake) || gpus_busy()) {
        timeout = min_u64(idle / NAP_FRACTION, LONGEST_NAP);
        quiet &= timeout >= SHORTEST_NAP;
    }
    if (!quiet || !timeout || (engine_thread.net && !net_may_sleep(engine_thread.net)))
        return;
    struct pollfd fds[] = {
        {.fd = engine_thread.doorbells, .events = POLLIN},
        {.fd = engine_thread.mailbox.fd, .events = POLLIN},
        {.fd = engine_thread.net ? net_fd(engine_thread.net) : -1, .events = POLLIN}};
    struct timespec duration = timespec_from(timeout);
    ppoll(fds, ARRAY_SIZE(fds), timeout == UINT64_MAX ? NULL : &duration, NULL);
    engine.restless_until =
        engine.pass + divide_up(engine_thread.comm_count - engine_thread.parked, TURNS_PER_PASS);
    if (fds[0].revents)
        engine_answer_doorbells();
}

static void *engine_run(UNUSED void *argument)
{
    prctl(PR_SET_TIMERSLACK, 1000);
    struct backoff backoff = {0};
    uint64_t last_moved = 0;
    while (!engine.stopping || engine_thread.comm_count) {
        bool moved = engine_work();
        uint64_t now = engine.now = clock_now();
        engine_sweep();
        if (moved) {
            backoff = (struct backoff){0};
            last_moved = now;
        } else if (engine.pass >= engine.restless_until && !backoff_pause(&backoff)) {
            engine_sleep(now, now - last_moved);
        }
    }
    net_close(engine_thread.net);
    operations_clear();
    scratch_trim(UINT64_MAX);
    return NULL;
}

bool engine_start(struct mailbox *control)
{
    engine_thread.control = control;
    list_init(&engine_thread.awake);
    engine_thread.doorbells = epoll_create1(EPOLL_CLOEXEC);
    return engine_thread.doorbells >= 0 && mailbox_init(&engine_thread.mailbox) &&
           !thread_start(&engine.thread, "colld-engine", engine_run, NULL);
}

static void stop(UNUSED struct message *message)
{
    engine.stopping = true;
}

void engine_stop(void)
{
    static struct message message;
    engine_post(&message, stop);
    pthread_join(engine.thread, NULL);
    mailbox_clear(&engine_thread.mailbox);
    close_fd(&engine_thread.doorbells);
}

void engine_give_up_net(void)
{
    scratch_trim(UINT64_MAX); /* It is registered with that net. */
    engine_thread.net = NULL;
}

static void adopt_net(UNUSED struct message *message)
{
    engine_thread.net = engine.offered_net;
}

void engine_adopt_net(struct net *net)
{
    static struct message message;
    engine.offered_net = net;
    engine_post(&message, adopt_net);
}
