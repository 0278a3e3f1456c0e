/*
 * The direct lane's middle-sized calls. An input that has to be copied anyway is copied before its
 * rank posts, to the post's annex. If all ranks do that, the posts are the only signals, where a
 * ring takes two or three more. Each rank decides alone; unless all do, the call uses the rings.
 */
#pragma once

#include "libclient/call/call.h"

/* Returns the post's `annexed`. */
bool annex_offer(struct call *call, const struct post *post);

/* Has the track's host runner find the ranks' inputs in their annexes, if all are there. */
bool annex_bind(struct call *call);
