/*
 * The engine polls only teams that are awake. One that has nothing to do for a while is parked: its
 * board then tells ranks to ring the doorbell. With all teams parked the thread sleeps, so idle
 * communicators cost nothing. A GPU's write rings no bell, so teams that expect one stay awake, and
 * the thread naps for a fraction of the time that it has already waited.
 *
 * Teams share the thread by deficit round robin over the bytes that it reads and writes for them.
 * Of those that used up their last turn, the heaviest gets a whole one and the others a part, so no
 * weight and no size of message makes a turn long.
 */
#include "daemon/engine/engine.h"

#include "base/backoff.h"
#include "daemon/device/scratch.h"
#include "daemon/engine/internal.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/prctl.h>

#define TURN_BYTES ((int64_t)(512 * KIB))
#define SWEEP_INTERVAL (20 * MICROSECOND)
#define SWEEPS_BEFORE_PARKING 64
#define NAP_FRACTION 16
#define SHORTEST_NAP (100 * MICROSECOND)
#define LONGEST_NAP (1 * MILLISECOND)

static struct {
    pthread_t thread;
    struct mailbox mailbox, *control;
    int doorbells; /* an epoll set */
    struct net *net, *offered_net;
    struct list awake;
    uint32_t teams, parked;
    uint32_t heaviest; /* the greatest weight that used up its turn in this pass */
    uint64_t swept;
    bool stopping;
} engine;

void engine_post(struct message *message, void (*run)(struct message *))
{
    mailbox_post(&engine.mailbox, message, run);
}

void engine_tell_control(struct message *message, void (*run)(struct message *))
{
    mailbox_post(engine.control, message, run);
}

struct net *engine_net(void)
{
    return engine.net;
}

bool engine_watch(struct team *team)
{
    engine.teams++;
    list_append(&engine.awake, &team->in_awake);
    /* Edge-triggered and never read, so no client can make the engine block on it. */
    struct epoll_event event = {.events = EPOLLIN | EPOLLET, .data.ptr = team};
    return !epoll_ctl(engine.doorbells, EPOLL_CTL_ADD, team->roster->doorbell, &event);
}

void engine_unwatch(struct team *team)
{
    engine.teams--;
    list_remove(&team->in_awake);
    epoll_ctl(engine.doorbells, EPOLL_CTL_DEL, team->roster->doorbell, NULL);
}

void engine_wake(struct team *team)
{
    team->idle_for = 0;
    if (!list_empty(&team->in_awake))
        return;
    engine.parked--;
    list_append(&engine.awake, &team->in_awake);
    atomic_store(&team->board->header->daemon_asleep, 0);
}

/* Returns false if the team turned out to have work. */
static bool engine_park(struct team *team)
{
    if (team->polling)
        return true;
    atomic_store(&team->board->header->daemon_asleep, 1);
    atomic_thread_fence(memory_order_seq_cst);
    enum progress progress = team_progress(team);
    if (progress == PROGRESS_CLOSED)
        return false;
    if (progress == PROGRESS_SOME || team->polling) {
        atomic_store(&team->board->header->daemon_asleep, 0);
        team->idle_for = 0;
        return false;
    }
    engine.parked++;
    list_remove(&team->in_awake);
    return true;
}

static void engine_answer_doorbells(void)
{
    struct epoll_event events[64];
    int count = epoll_wait(engine.doorbells, events, ARRAY_SIZE(events), 0);
    for (int i = 0; i < count; i++)
        engine_wake(events[i].data.ptr);
}

/* While some teams keep the engine busy, the others must still be woken and parked. */
static void engine_sweep(uint64_t now)
{
    if (now - engine.swept < SWEEP_INTERVAL)
        return;
    engine.swept = now;
    if (engine.parked)
        engine_answer_doorbells();
    list_for_each(struct team, team, &engine.awake, in_awake)
        if (++team->idle_for > SWEEPS_BEFORE_PARKING)
            engine_park(team);
    scratch_trim(now);
}

static bool engine_give_turn(struct team *team, uint32_t heaviest)
{
    uint32_t weight = team->roster->weight;
    team->allowance += weight >= heaviest ? TURN_BYTES : TURN_BYTES * weight / heaviest;
    team->allowance = team->allowance < TURN_BYTES ? team->allowance : TURN_BYTES;
    int64_t before = team->allowance;
    enum progress progress = team_progress(team);
    /* A round that ended within the turn leaves some of it for the next round. */
    if (progress == PROGRESS_SOME && team->allowance > 0 && team->allowance < before)
        progress = team_progress(team) == PROGRESS_CLOSED ? PROGRESS_CLOSED : PROGRESS_SOME;
    if (progress == PROGRESS_CLOSED)
        return true;
    if (team->allowance <= 0)
        engine.heaviest = (uint32_t)max_u64(engine.heaviest, weight);
    else if (progress == PROGRESS_NONE)
        return false;
    team->idle_for = 0;
    return true;
}

static bool engine_work(void)
{
    bool moved = mailbox_drain(&engine.mailbox);
    uint32_t heaviest = engine.heaviest;
    engine.heaviest = 0;
    list_for_each(struct team, team, &engine.awake, in_awake)
        moved |= engine_give_turn(team, heaviest);
    moved |= gpus_poll();
    return (engine.net && net_poll(engine.net)) || moved;
}

static void engine_sleep(uint64_t now, uint64_t idle)
{
    bool quiet = true;
    list_for_each(struct team, team, &engine.awake, in_awake)
        quiet &= engine_park(team);
    uint64_t trim = scratch_trim(now);
    uint64_t timeout = trim == UINT64_MAX ? UINT64_MAX : trim - now;
    if (!list_empty(&engine.awake) || gpus_busy()) {
        timeout = min_u64(idle / NAP_FRACTION, LONGEST_NAP);
        quiet &= timeout >= SHORTEST_NAP;
    }
    if (quiet && engine.net)
        timeout = min_u64(timeout, net_may_sleep(engine.net));
    if (!quiet || !timeout)
        return;
    struct pollfd fds[] = {{.fd = engine.doorbells, .events = POLLIN},
                           {.fd = engine.mailbox.fd, .events = POLLIN},
                           {.fd = engine.net ? net_fd(engine.net) : -1, .events = POLLIN}};
    struct timespec duration = timespec_from(timeout);
    ppoll(fds, ARRAY_SIZE(fds), timeout == UINT64_MAX ? NULL : &duration, NULL);
    if (fds[0].revents)
        engine_answer_doorbells();
}

static void *engine_run(UNUSED void *argument)
{
    prctl(PR_SET_TIMERSLACK, 1000);
    struct patience patience = {0};
    uint64_t last_moved = 0;
    while (!engine.stopping || engine.teams) {
        bool moved = engine_work();
        uint64_t now = clock_now();
        engine_sweep(now);
        if (moved) {
            patience = (struct patience){0};
            last_moved = now;
        } else if (!patience_pause(&patience)) {
            engine_sleep(now, now - last_moved);
        }
    }
    net_close(engine.net);
    operations_clear();
    scratch_trim(UINT64_MAX);
    return NULL;
}

bool engine_start(struct mailbox *control)
{
    engine.control = control;
    list_init(&engine.awake);
    engine.doorbells = epoll_create1(EPOLL_CLOEXEC);
    return engine.doorbells >= 0 && mailbox_init(&engine.mailbox) &&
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
    mailbox_clear(&engine.mailbox);
    close_fd(&engine.doorbells);
}

static void adopt_net(UNUSED struct message *message)
{
    engine.net = engine.offered_net;
}

void engine_adopt_net(struct net *net)
{
    static struct message message;
    engine.offered_net = net;
    engine_post(&message, adopt_net);
}
