/*
 * Fuses a group's small allreduces into one call, so that the ranks exchange data once for all of
 * them. The fused call is the library's own, and is freed when it ends. The communicator is locked.
 */
#pragma once

#include "libclient/call/call.h"

/*
 * Replaces runs of calls in the list, whose communicators are locked. Ranks must find the same
 * runs, so nothing counts but the calls' signatures and where the caller changes streams.
 */
void fuse_calls(struct list *calls);

/* Gathers a packed call's inputs. Only once it has the queue head: earlier calls may write them. */
void fused_pack(struct call *fused);
/* Hands out its results, before it gives up the queue head: the next call may read them. */
void fused_unpack(struct call *fused);
