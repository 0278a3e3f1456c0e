/*
 * A switch in software for each of two rails, which spoils traffic on demand. test_links.sh gives
 * every node a veth cable to each. A child process forwards the frames; failures end the program.
 */
#pragma once

#include "tests/chaos/shared.h"

#define RAILS 2

struct cable {
    int node, rail;
};

enum direction { FROM_NODE = 1, TO_NODE = 2, BOTH_WAYS = FROM_NODE | TO_NODE };

/* What is done to one TCP segment that has data. Its checksum stays right. */
struct strike {
    enum { STRIKE_FLIP, STRIKE_RESET } kind;
    bool at_handshake; /* only connections that open from now on count */
    unsigned skip;     /* so many segments pass first */
    uint64_t place;    /* which bit of the data; counted round and round */
};

void rail_switch_start(void);
void rail_switch_stop(void);

/* The cable loses all frames in those directions. 0 mends it. */
void rail_switch_drop(struct cable cable, enum direction directions);

/* Of TCP data that has passed it. */
uint64_t rail_switch_bytes(struct cable cable);

/* Strikes wait in two slots. The second is looked at once the first is empty. */
void rail_switch_arm(int slot, struct strike strike);

/* Empties the slot, and returns whether its strike has hit. */
bool rail_switch_disarm(int slot);
