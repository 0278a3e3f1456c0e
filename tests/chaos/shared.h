/* The memory that the chaos test shares with the processes of the job under test. */
#pragma once

#include "tests/support/rank.h"

#define NODES 3
#define MAX_JOB_SIZE 6
#define SPARES 3
#define MAX_EPOCHS 256

/* A set of processes is a bit for each. */
struct rank_process {
    pid_t pid; /* 0 once it is reaped */
    int node;
    bool daemon_lane;

    atomic_uint comm_processes; /* the processes of its current communicator */
    atomic_uint steps;          /* that it has checked */
    atomic_uint errors;         /* of calls */
    atomic_bool finished;       /* it was still in the job at the end */
    atomic_bool idle;           /* it has left the job, and only watches its buffers */
    atomic_bool spare;          /* it waits for a repair to take it */
    _Atomic uint64_t learnt;    /* when it got its first error */
    _Atomic uint64_t shrunk;    /* when its first shrink or repair succeeded */
    char case_text[CASE_TEXT_SIZE], error_log[2048];
};

struct shared_state {
    struct daemon daemons[NODES];
    char name[COMM_NAME_SIZE];
    uint64_t seed, join_timeout_ms;
    size_t most_bytes;
    bool busy;       /* its calls are large and repeated, so that a fault strikes in mid-transfer */
    bool impatient;  /* it gives up on a daemon before the other daemons do */
    bool repairs;    /* instead of shrinking */
    int size, count; /* of its ranks; of those and its spares */
    _Atomic uint64_t timeout_ms; /* of calls and shrinks */
    atomic_bool finish, dismiss;
    /* Each communicator that gets to work is the next epoch, which only one may claim. */
    atomic_uint epoch, epoch_processes[MAX_EPOCHS];
    struct rank_process processes[MAX_JOB_SIZE + SPARES];
};

/* Checks random calls, and recovers from each error, until the end or until it is left out. */
_Noreturn void rank_process_run(struct shared_state *shared, int index);
