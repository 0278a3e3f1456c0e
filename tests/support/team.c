#include "tests/support/team.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>

/* Long enough for ranks that are still opening a GPU. */
#define MEETING_TIMEOUT (40 * SECOND)

void team_connect(struct team *team, int rank)
{
    *team = (struct team){.rank = rank,
                          .size = (int)strlen(world->layout),
                          .common = world->seed,
                          .own = hash_mix(world->seed, 2 + (uint64_t)rank)};
    for (int other = 0; other < team->size; other++)
        team->nodes[other] = layout_node(world->layout, other);
    if (layout_forces_daemon_lane(world->layout, rank))
        setenv("COLL_LANE", "daemon", 1);
    else
        unsetenv("COLL_LANE");
    check_case("connecting");
    CHECK_OK(coll_connect(team_daemon(team)->socket, &team->client));
}

const char *team_name(char name[TEAM_NAME_SIZE], const char *label)
{
    bool spans = layout_spans_nodes(world->layout);
    snprintf(name, TEAM_NAME_SIZE, "%s-%u%s%s", label, world->serial, spans ? "@" : "",
             spans ? world->daemons[0].address : "");
    return name;
}

coll_status team_join(struct team *team, const char *label, const coll_comm_options *options)
{
    char name[TEAM_NAME_SIZE];
    coll_comm_options sized = options ? *options : (coll_comm_options){0};
    sized.size = sizeof sized;
    team->flags = sized.flags;
    check_case("joining %s", team_name(name, label));
    return coll_comm_join(team->client, name, team->rank, team->size, options ? &sized : NULL,
                          &team->comm);
}

struct team team_another(struct team *team, const char *label, const coll_comm_options *options)
{
    struct team other = *team;
    other.common = hash_mix(random_next(&team->common), 0);
    other.own = hash_mix(random_next(&team->own), 0);
    CHECK_OK(team_join(&other, label, options));
    return other;
}

void team_leave(struct team *team)
{
    coll_comm_leave(team->comm);
    team->comm = NULL;
}

const struct daemon *team_daemon(const struct team *team)
{
    return &world->daemons[team->nodes[team->rank]];
}

void team_check_shown(const struct team *team, const char *key, const char *expected)
{
    json_auto_t *status = daemon_status(team_daemon(team));
    const json_t *communicators = json_object_get(status, "communicators");
    CHECK(json_array_size(communicators) == 1);
    const json_t *ranks = json_object_get(json_array_get(communicators, 0), "ranks");
    const char *shown = NULL;
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        const json_t *entry = json_array_get(ranks, i);
        if (json_integer_value(json_object_get(entry, "rank")) == team->rank)
            shown = json_string_value(json_object_get(entry, key));
    }
    CHECK_THAT(shown && strcmp(shown, expected) == 0, "the status gives the %s as %s, not %s", key,
               shown ? shown : "nothing", expected);
}

void team_meet(const struct team *team)
{
    unsigned meeting = atomic_fetch_add(&world->ranks[team->rank].meetings, 1) + 1;
    uint64_t deadline = clock_now() + MEETING_TIMEOUT;
    for (int rank = 0; rank < team->size; rank++) {
        while (atomic_load(&world->ranks[rank].meetings) < meeting) {
            CHECK_THAT(clock_now() < deadline, "rank %d missed meeting %u", rank, meeting);
            usleep(200);
        }
    }
}

void team_exit(const struct team *team)
{
    atomic_store(&world->ranks[team->rank].departs, true);
    _exit(EXIT_SUCCESS);
}

void team_die(const struct team *team)
{
    atomic_store(&world->ranks[team->rank].departs, true);
    raise(SIGKILL);
    abort();
}

void team_kill_daemon(const struct team *team, int signal_number)
{
    atomic_store(&world->daemon_signals[team->nodes[team->rank]], signal_number);
    CHECK(kill(team_daemon(team)->pid, signal_number) == 0);
}
