#include "tests/support/rank.h"

#include "libclient/client/client.h"
#include "libclient/p2p/p2p.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>

/* Long enough for ranks that are still opening a GPU. */
#define MEETING_TIMEOUT (40 * SECOND)

void rank_connect(struct test_rank *self, int rank)
{
    *self = (struct test_rank){.rank = rank,
                               .size = (int)strlen(world->layout),
                               .common = world->seed,
                               .own = hash_mix(world->seed, 2 + (uint64_t)rank)};
    for (int other = 0; other < self->size; other++)
        self->nodes[other] = layout_node(world->layout, other);
    if (layout_forces_daemon_lane(world->layout, rank))
        setenv("COLL_LANE", "daemon", 1);
    else
        unsetenv("COLL_LANE");
    check_case("connecting");
    CHECK_OK(coll_connect(rank_daemon(self)->socket, &self->client));
}

void rank_connect_impatiently(struct test_rank *self, const char *milliseconds)
{
    setenv("COLL_DAEMON_TIMEOUT_MS", milliseconds, 1);
    coll_disconnect(self->client);
    rank_connect(self, self->rank);
    unsetenv("COLL_DAEMON_TIMEOUT_MS");
}

const char *comm_name_for(char name[COMM_NAME_SIZE], const char *label)
{
    bool spans = layout_spans_nodes(world->layout);
    snprintf(name, COMM_NAME_SIZE, "%s-%u%s%s", label, world->serial, spans ? "@" : "",
             spans ? world->daemons[0].address : "");
    return name;
}

coll_status rank_join(struct test_rank *self, const char *label, const coll_comm_options *options)
{
    char name[COMM_NAME_SIZE];
    coll_comm_options sized = options ? *options : (coll_comm_options){0};
    sized.size = sizeof sized;
    self->flags = sized.flags;
    check_case("joining %s", comm_name_for(name, label));
    return coll_comm_join(self->client, name, self->rank, self->size, options ? &sized : NULL,
                          &self->comm);
}

struct test_rank rank_join_another(struct test_rank *self, const char *label,
                                   const coll_comm_options *options)
{
    struct test_rank other = *self;
    other.common = hash_mix(random_next(&self->common), 0);
    other.own = hash_mix(random_next(&self->own), 0);
    CHECK_OK(rank_join(&other, label, options));
    return other;
}

void rank_leave(struct test_rank *self)
{
    coll_comm_leave(self->comm);
    self->comm = NULL;
}

const struct daemon *rank_daemon(const struct test_rank *self)
{
    return &world->daemons[self->nodes[self->rank]];
}

bool rank_lends_gpu(const struct test_rank *self)
{
    return atomic_load(&self->comm->shm.header->in_use[USE_GPU]);
}

bool rank_has_kernels(const struct test_rank *self)
{
    return self->comm->has_kernel_transfers;
}

void *rank_borrowers(const struct test_rank *self)
{
    const struct p2p *p2p = self->comm->p2p;
    return p2p->table.inboxes[self->comm->member] + inbox_leases(&p2p->layout) +
           offsetof(struct leases, borrowers);
}

struct queue_head *rank_queue_head(const struct test_rank *self)
{
    return shm_queue_head(&self->comm->shm, self->comm->member, COLLECTIVE_OP_QUEUE);
}

void rank_check_shown(const struct test_rank *self, const char *key, const char *expected)
{
    json_auto_t *status = daemon_status(rank_daemon(self));
    const json_t *communicators = json_object_get(status, "communicators");
    CHECK(json_array_size(communicators) == 1);
    const json_t *ranks = json_object_get(json_array_get(communicators, 0), "ranks");
    const char *shown = NULL;
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        const json_t *entry = json_array_get(ranks, i);
        if (json_integer_value(json_object_get(entry, "rank")) == self->rank)
            shown = json_string_value(json_object_get(entry, key));
    }
    CHECK_THAT(shown && strcmp(shown, expected) == 0, "the status gives the %s as %s, not %s", key,
               shown ? shown : "nothing", expected);
}

void rank_meet(const struct test_rank *self)
{
    unsigned meeting = atomic_fetch_add(&world->ranks[self->rank].meetings, 1) + 1;
    uint64_t deadline = clock_now() + MEETING_TIMEOUT;
    for (int rank = 0; rank < self->size; rank++) {
        while (atomic_load(&world->ranks[rank].meetings) < meeting) {
            CHECK_THAT(clock_now() < deadline, "rank %d missed meeting %u", rank, meeting);
            usleep(200);
        }
    }
}

void rank_exit(const struct test_rank *self)
{
    atomic_store(&world->ranks[self->rank].departs, true);
    _exit(EXIT_SUCCESS);
}

void rank_exit_well(const struct test_rank *self)
{
    atomic_store(&world->ranks[self->rank].departs, true);
    exit(EXIT_SUCCESS);
}

void rank_die(const struct test_rank *self)
{
    atomic_store(&world->ranks[self->rank].departs, true);
    raise(SIGKILL);
    abort();
}

void rank_kill_daemon(const struct test_rank *self, int signal_number)
{
    atomic_store(&world->daemon_signals[self->nodes[self->rank]], signal_number);
    CHECK(kill(rank_daemon(self)->pid, signal_number) == 0);
}

void ranks_lose_daemon(const struct test_rank *self)
{
    rank_meet(self);
    if (self->rank == 0) {
        rank_kill_daemon(self, SIGKILL);
        CHECK_EVENTUALLY(process_figure(rank_daemon(self)->pid, "Threads") <= 1 &&
                         process_count_fds(rank_daemon(self)->pid, "") <= 0);
    }
    /* Until its watcher has run, a client takes a new call for one that was under way. */
    CHECK_EVENTUALLY(self->client->lost || !self->client->reattach.running);
    rank_meet(self);
}

void rank_restart_daemon(const struct test_rank *self)
{
    world->daemon_restarts[self->nodes[self->rank]] = true;
    CHECK_EVENTUALLY(!world->daemon_restarts[self->nodes[self->rank]]);
}

struct test_rank rank_join_first(struct test_rank *self, int size, const coll_comm_options *options)
{
    struct test_rank part = *self;
    part.size = size;
    part.flags = options ? options->flags : 0;
    if (self->rank < size)
        CHECK_OK(rank_join(&part, "first", options));
    return part;
}

void rank_repair(const struct test_rank *self, struct test_rank *part,
                 const coll_comm_options *options, coll_shrink_options shrink)
{
    char name[COMM_NAME_SIZE];
    check_case("repairing");
    comm_name_for(name, "spares");
    if (part->comm)
        CHECK_OK(coll_comm_repair(part->comm, name, &shrink));
    else
        CHECK_OK(coll_comm_join_spare(part->client, name, options, &part->comm));
    CHECK(coll_comm_size(part->comm) == part->size);
    CHECK(part->rank >= part->size || coll_comm_rank(part->comm) == part->rank);
    part->rank = coll_comm_rank(part->comm);
    CHECK_OK(
        coll_allgather(part->comm, &self->nodes[self->rank], part->nodes, 1, COLL_INT32, NULL));
}
