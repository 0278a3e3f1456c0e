/*
 * The direct lane's middle-sized calls. An input that has to be copied anyway is copied before its
 * rank posts, to the envelope's bounce buffer. If all ranks do that, the envelopes are the only
 * signals, where a ring takes two or three more. Each rank decides alone; unless all do, the call
 * uses the rings.
 */
#pragma once

#include "libclient/call/call.h"

/* Returns the envelope's `annexed`. */
bool bounce_offer(struct call *call, const struct envelope *envelope);

/* Has the op queue's host runner find the ranks' inputs in their bounce buffers, if all are there.
 */
bool bounce_bind(struct call *call);
