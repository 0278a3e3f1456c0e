/* One job, from its start through one fault to its end. A broken rule ends the program. */
#pragma once

#include "tests/chaos/cluster.h"

enum fault_kind {
    KILL_RANK,
    KILL_TWO_RANKS, /* the second about when the others shrink */
    KILL_JOINING_RANK,
    KILL_DAEMON,  /* never the first node's, so that its leaks add up */
    CRASH_DAEMON, /* over and over, under a job of one node, which must not notice */
    PAUSE_RANK,   /* these three end before any time-out */
    PAUSE_DAEMON,
    PAUSE_LINK,
    STOP_RANK, /* and these only once the others have decided what to do */
    STOP_DAEMON,
    CUT_LINK,
    FREEZE_NODE,   /* as when a virtual machine is paused: its link, its daemon and its ranks */
    FLAP_LINK,     /* it is back about when the daemons give up */
    RESET_CONTROL, /* one node's connections of that kind with one other */
    RESET_DATA,
    STALL_RANK, /* these three strike in mid-transfer, and end after the buffers are reused */
    STALL_DAEMON,
    STALL_LINK, /* it crawls, and a rank dies */
    LINKS,      /* these two need rails; see link_faults.h */
    FAILOVER,
    UPGRADE, /* while the job forms or runs; these three spare the first node too */
    UPGRADE_AND_KILL_RANK,
    UPGRADE_AND_KILL_DAEMON, /* the old process, before or after it retires */
    NO_FAULT
};

#define FAULT_KINDS NO_FAULT

struct round_result {
    unsigned steps, errors;
    bool went_on;
    uint64_t to_learn;  /* from the fault until the last survivor had its error; 0 if none did */
    uint64_t to_shrink; /* from then until the last had a new communicator */
};

/* Without a fault the job has a rank on every node, and the seed is the coordinator. */
struct round_result round_run(const struct cluster *cluster, enum fault_kind kind, uint64_t seed);
