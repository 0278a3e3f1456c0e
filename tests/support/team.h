/* One rank's view of a communicator, and what its process can do to the others in a test. */
#pragma once

#include "tests/support/world.h"

#define MAX_TEAM 16
#define TEAM_NAME_SIZE 128

struct team {
    coll_client *client;
    coll_comm *comm;
    int rank, size;
    int nodes[MAX_TEAM];
    uint32_t flags;  /* the communicator's */
    uint64_t common; /* a random state that all ranks advance in step */
    uint64_t own;    /* and one that they do not */
};

static inline uint64_t random_next(uint64_t *state)
{
    return *state = hash_mix(*state, 1);
}

static inline uint64_t random_below(uint64_t *state, uint64_t limit)
{
    return random_next(state) % limit;
}

/* Connects as this rank of the world's layout. */
void team_connect(struct team *team, int rank);

/* The name to join, which is unique to the label and this run of the test. */
const char *team_name(char name[TEAM_NAME_SIZE], const char *label);

/* options may be NULL, and need no size. */
coll_status team_join(struct team *team, const char *label, const coll_comm_options *options);

/* Joins another communicator of the same ranks, through the same client. */
struct team team_another(struct team *team, const char *label, const coll_comm_options *options);
void team_leave(struct team *team);

const struct daemon *team_daemon(const struct team *team);

/* What the status of the rank's daemon says of it under key. It must be in one communicator. */
void team_check_shown(const struct team *team, const char *key, const char *expected);

/* The rest take the team that the test was given, and bypass colld. */

/* Waits until every other rank has called this as often, or its process has ended. */
void team_meet(const struct team *team);

/* End the process without leaving or disconnecting. */
_Noreturn void team_exit(const struct team *team);
_Noreturn void team_die(const struct team *team);

void team_kill_daemon(const struct team *team, int signal_number);
