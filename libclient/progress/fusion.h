/* Makes one call of a group's small allreduces, which then pay for one exchange between them. */
#pragma once

#include "libclient/call/call.h"

/*
 * Replaces runs of calls in the list, whose communicators are locked. Ranks must find the same
 * runs, so nothing counts but the calls' signatures and where the caller changes streams.
 */
void fuse_calls(struct list *calls);

/* Gathers a packed call's inputs. Not before its turn, since earlier calls may write them. */
void fused_pack(struct call *fused);
/* Hands out its results, before its turn ends, since the next call may read them at once. */
void fused_unpack(struct call *fused);
