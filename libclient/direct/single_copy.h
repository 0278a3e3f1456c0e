/*
 * Lets the node's other ranks read a call's private input with process_vm_readv(), so that it is
 * copied once and not twice. They name the process by its *anchor*: a thread that only sleeps.
 * Ending that thread takes the access away, which is how a failed call gets its buffer back.
 *
 * A rank starts its anchor at its first call that could use one. Its peers then try it, since Yama,
 * seccomp or a PID namespace may keep them out. Calls are staged until they have succeeded.
 *
 * The kernel pins every page that it copies, so on some machines two copies are faster. A call's
 * root times both ways, for each collective and size, and tells the others which to take next. The
 * communicator owns the thread, and is locked.
 */
#pragma once

#include "libclient/call/call.h"

/* Set in a peer's address, which the executor must not take for an equal one of this process. */
#define REMOTE_ADDRESS ((uintptr_t)1 << 62)

/* For every call that is not eager. Returns whether it has leased its input in this way. */
bool single_copy_offer(struct call *call, struct envelope *envelope);

/* For a call that has a `way`: after its offer, once all envelopes are there, and at its end. */
void single_copy_note_offered(struct call *call, struct envelope *envelope);
void single_copy_note_met(struct call *call);
void single_copy_note_done(struct call *call);

/* Carries out a copy from a member's memory. If it returns false, the communicator will fail. */
bool single_copy_read(struct call *call, uint32_t member, const struct work *work);

/* After anchor_close(): whether a read that began earlier may still go on. */
bool single_copy_is_being_read(const struct call *call);

/* No read starts after this. Takes a communicator without an anchor. */
void anchor_close(struct coll_comm *comm);
