/*
 * A rail's progress thread. It polls its port and the queues of the members that are awake. With
 * nothing to do it spins, yields and then sleeps, as base/backoff.h says. A kernel cannot ring a
 * doorbell, so while a member wants polling the thread only naps.
 */
#include "daemon/net/protocol/state.h"

#include "base/backoff.h"

#include <poll.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/prctl.h>

#define TICK (2 * MILLISECOND)
#define COMMANDS_PER_USER 256 /* in one pass; looking at a member counts as one */
#define USER_BUCKETS 61       /* users in one bucket have one share */
#define TICKS_BEFORE_PARKING 2
#define DOORBELL_INTERVAL (20 * MICROSECOND)
#define LONGEST_LAZINESS (100 * MICROSECOND)
/* With a core of its own it stays awake so long after its last work; or while kernels may post. */
#define AWAKE_TIME (2 * MILLISECOND)
#define AWAKE_TIME_FOR_KERNELS (100 * MILLISECOND)
#define NAP (40 * MICROSECOND)
#define TIMER_SLACK_NANOSECONDS 1000

static void progress_answer_doorbells(struct progress_thread *thread)
{
    struct epoll_event events[64];
    int count = epoll_wait(thread->doorbells, events, ARRAY_SIZE(events), 0);
    thread->last_doorbells = thread->now;
    for (int i = 0; i < count; i++) {
        struct net_comm *net_comm = events[i].data.ptr;
        for (uint32_t member = 0; member < net_comm->options.member_count; member++)
            if (net_comm->members[member].home == thread)
                member_wake(&net_comm->members[member]);
    }
}

static void progress_tick(struct progress_thread *thread)
{
    thread->last_tick = thread->now;
    list_for_each(struct member_state, member, &thread->awake, in_awake) {
        if (++member->idle_ticks > TICKS_BEFORE_PARKING)
            member_park(member);
        else
            match_announce(member);
    }
}

/* What is due by the clock. */
static void progress_keep_time(struct progress_thread *thread, bool moved)
{
    uint64_t now = thread->now = clock_now();
    if (thread->paths_changed || thread->next_deadline <= now)
        paths_attend(thread);
    if (thread->must_probe)
        watch_probe(thread);
    if (thread->next_watch <= now)
        watch_tick(thread);
    if (thread->parked && now - thread->last_doorbells >= DOORBELL_INTERVAL)
        progress_answer_doorbells(thread);
    if (now - thread->last_tick >= TICK)
        progress_tick(thread);
    if (!moved || now - thread->lazy_since >= LONGEST_LAZINESS)
        transmit_hurry(thread);
}

/* If a user's members cost too much, the next pass starts at the first that was passed over. */
static bool progress_serve_members(struct progress_thread *thread)
{
    uint16_t spent[USER_BUCKETS] = {0};
    struct member_state *passed_over = NULL;
    bool moved = false;
    thread->polling = 0;
    list_for_each(struct member_state, member, &thread->awake, in_awake) {
        uint16_t *own = &spent[member->net_comm->options.sharer.user % USER_BUCKETS];
        if (*own >= COMMANDS_PER_USER) {
            passed_over = passed_over ? passed_over : member;
            continue;
        }
        unsigned count = member_serve(member);
        *own += 1 + count;
        moved |= count > 0;
    }
    if (passed_over) {
        list_remove(&thread->awake);
        list_append(&passed_over->in_awake, &thread->awake);
    }
    return moved;
}

static bool progress_work(struct progress_thread *thread)
{
    bool moved = handoff_drain(&thread->handoff);
    moved |= progress_serve_members(thread);
    moved |= transmit_flush(thread);
    moved |= thread->net->link->poll(thread->rail->port);
    moved |= transmit_flush(thread);
    progress_keep_time(thread, moved);
    return transmit_flush(thread) || moved;
}

static void progress_sleep(struct progress_thread *thread)
{
    bool quiet = true;
    list_for_each(struct member_state, member, &thread->awake, in_awake)
        quiet &= member_park(member);
    if (transmit_flush(thread) || !quiet || !list_empty(&thread->lazy))
        return;
    uint64_t now = clock_now(), time = list_empty(&thread->awake) ? NEVER : NAP;
    uint64_t deadline = min_u64(thread->next_deadline, thread->next_watch);
    if (deadline != NEVER)
        time = min_u64(time, max_u64(deadline, now) - now);
    time = min_u64(time, thread->net->link->may_sleep(thread->rail->port));
    if (!time || !handoff_may_sleep(&thread->handoff))
        return;
    struct pollfd fds[] = {{.fd = thread->doorbells, .events = POLLIN},
                           {.fd = thread->handoff.fd, .events = POLLIN},
                           {.fd = thread->rail->port->fd, .events = POLLIN}};
    struct timespec duration = timespec_from(time);
    ppoll(fds, ARRAY_SIZE(fds), time == NEVER ? NULL : &duration, NULL);
    thread->now = clock_now();
    if (fds[0].revents)
        progress_answer_doorbells(thread);
}

static bool progress_is_over(struct progress_thread *thread)
{
    if (!thread->stopping)
        return false;
    pthread_mutex_lock(&thread->net->lock);
    bool over = list_empty(&thread->paths);
    pthread_mutex_unlock(&thread->net->lock);
    return over;
}

static void *progress_run(void *argument)
{
    struct progress_thread *thread = argument;
    struct backoff backoff = {0};
    uint64_t last_moved = 0;
    locality_bind(thread->net->topology, &thread->net->rails.info.rails[thread->rail->index]);
    prctl(PR_SET_TIMERSLACK, TIMER_SLACK_NANOSECONDS);
    for (;;) {
        bool moved = progress_work(thread);
        if (progress_is_over(thread))
            return NULL;
        if (moved) {
            backoff = (struct backoff){0};
            last_moved = thread->now;
        } else if (backoff_pause(&backoff)) {
            continue;
        } else if (!backoff_core_is_shared() &&
                   thread->now - last_moved <
                       (thread->polling ? AWAKE_TIME_FOR_KERNELS : AWAKE_TIME)) {
            backoff = (struct backoff){0};
        } else {
            progress_sleep(thread);
        }
    }
}

/* progress_clear() must follow, after a failure too. */
bool progress_init(struct progress_thread *thread, struct net *net, struct rail *rail)
{
    thread->net = net;
    thread->rail = rail;
    thread->next_deadline = thread->next_watch = NEVER;
    thread->doorbells = epoll_create1(EPOLL_CLOEXEC);
    struct list *lists[] = {&thread->paths, &thread->awake, &thread->busy,
                            &thread->lazy,  &thread->open,  &thread->watched};
    for (size_t i = 0; i < ARRAY_SIZE(lists); i++)
        list_init(lists[i]);
    return handoff_init(&thread->handoff) && thread->doorbells >= 0 &&
           hash_table_init(&thread->net_comms) && hash_table_init(&thread->links) &&
           hash_table_init(&thread->awaited);
}

/* Returns 0 or an error number. */
int progress_start(struct progress_thread *thread)
{
    char name[16];
    snprintf(name, sizeof(name), "colld-net-%u", thread->rail->index % NET_MAX_RAILS);
    int error = thread_start(&thread->thread, name, progress_run, thread);
    thread->started = !error;
    return error;
}

/*
 * Closing a socket can destroy data that was reported as delivered but is still on its way. So each
 * peer is told farewell, and has a moment to read up to there and cut the link from its side.
 */
static void progress_stop(struct message *message)
{
    struct progress_thread *thread = CONTAINER_OF(message, struct progress_thread, stop);
    uint64_t deadline = clock_now() + thread->net->limits.linger_time;
    thread->stopping = true;
    pthread_mutex_lock(&thread->net->lock);
    list_for_each(struct path, path, &thread->paths, in_thread)
        path_schedule(path, path->state == NET_PATH_UP ? deadline : 0);
    pthread_mutex_unlock(&thread->net->lock);
    list_for_each(struct path, path, &thread->open, in_open)
        transmit_mark_busy(path);
}

void progress_ask_to_stop(struct progress_thread *thread)
{
    if (thread->started)
        handoff_post(&thread->handoff, &thread->stop, progress_stop);
}

void progress_join(struct progress_thread *thread)
{
    if (thread->started)
        pthread_join(thread->thread, NULL);
}

/* Takes one that was never initialized. */
void progress_clear(struct progress_thread *thread)
{
    if (!thread->net)
        return;
    handoff_clear(&thread->handoff);
    close_fd(&thread->doorbells);
    hash_table_destroy(&thread->net_comms);
    hash_table_destroy(&thread->links);
    hash_table_destroy(&thread->awaited);
}
