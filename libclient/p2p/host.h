/*
 * Calls that the host drives, on an op queue whose peers may use kernels. Such a call first waits
 * to see what all of its peers do. So its kernel never waits for long, and cannot hold up a
 * hardware queue that another call needs. The communicator's lock is held.
 */
#pragma once

#include "libclient/p2p/p2p.h"

/* For a call that has published its envelope. Returns LANE_COUNT until the lane is known. */
enum lane p2p_choose_lane(const struct call *call);

enum call_progress p2p_begin(struct call *call);

/* For a call that has failed. Ends its kernel, if it has one, and returns whether that is over. */
bool p2p_reclaim(struct call *call);
