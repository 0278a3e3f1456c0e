/*
 * One rank of a communicator in a test, and what its process can do to the others. Each test
 * function gets one, called self; a further communicator gives another.
 */
#pragma once

#include "tests/support/world.h"

#define MAX_COMM_SIZE 16
#define COMM_NAME_SIZE 128

struct test_rank {
    coll_client *client;
    coll_comm *comm;
    int rank, size;
    int nodes[MAX_COMM_SIZE];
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
void rank_connect(struct test_rank *self, int rank);

/* Connects anew, with this COLL_DAEMON_TIMEOUT_MS. */
void rank_connect_impatiently(struct test_rank *self, const char *milliseconds);

/* The name to join, which is unique to the label and this run of the test. */
const char *comm_name_for(char name[COMM_NAME_SIZE], const char *label);

/* options may be NULL, and need no size. */
coll_status rank_join(struct test_rank *self, const char *label, const coll_comm_options *options);

/* Joins another communicator of the same ranks, through the same client. */
struct test_rank rank_join_another(struct test_rank *self, const char *label,
                                   const coll_comm_options *options);
void rank_leave(struct test_rank *self);

/* Joins a communicator of the first ranks. The others are its spares, and get no handle yet. */
struct test_rank rank_join_first(struct test_rank *self, int size,
                                 const coll_comm_options *options);

/* Repairs that communicator, or waits as its spare with these options. */
void rank_repair(const struct test_rank *self, struct test_rank *part,
                 const coll_comm_options *options, coll_shrink_options shrink);

const struct daemon *rank_daemon(const struct test_rank *self);

/* Whether that daemon may still use GPU memory, or streams, of the rank's communicator. */
bool rank_lends_gpu(const struct test_rank *self);

/* Of its collectives. */
struct queue_head *rank_queue_head(const struct test_rank *self);

/* Whether its sends and receives on streams run in the gpu-direct lane. */
bool rank_has_kernels(const struct test_rank *self);

/* In its GPU's memory; see kernels/direct/lease.h. */
void *rank_borrowers(const struct test_rank *self);

/* What the status of the rank's daemon says of it under key. It must be in one communicator. */
void rank_check_shown(const struct test_rank *self, const char *key, const char *expected);

/* The rest take the rank that the test was given, and bypass colld. */

/* Waits until every other rank has called this as often, or its process has ended. */
void rank_meet(const struct test_rank *self);

/* End the process without leaving or disconnecting. */
_Noreturn void rank_exit(const struct test_rank *self);
_Noreturn void rank_exit_well(const struct test_rank *self); /* The library notes the status. */
_Noreturn void rank_die(const struct test_rank *self);

void rank_kill_daemon(const struct test_rank *self, int signal_number);

/* Every rank calls this. The first kills their daemon, and all return once they know of it. */
void ranks_lose_daemon(const struct test_rank *self);

/* Kills it if it runs, and returns when its successor is ready. */
void rank_restart_daemon(const struct test_rank *self);
