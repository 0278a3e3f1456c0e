/*
 * Poisons a failed call's output: sets all of its bits. A stream cannot know beforehand whether its
 * call will fail, so the call ends with a step that checks: a small kernel, or for host memory a
 * function that the driver calls. There are two exceptions. The gpu-direct lane's kernel checks by
 * itself, and on a shared GPU the rank may leave a poison request instead (proto/shm.h). The thread
 * that drives or enqueues the call runs these.
 */
#pragma once

#include "libclient/call/call.h"

/* For a call that the host drives. On a GPU, the call's event follows the work. */
void poison_now(struct call *call);

/*
 * For a call on a stream whose request is complete but not yet submitted. `source` has its buffers.
 * It may set call->stream.poison, which poison_enqueue() takes, or else free().
 */
coll_status poison_prepare(struct call *call, struct call *source, struct error *err);

/* The call has failed if the word is below `least` by then. Returns the driver's error. */
int poison_enqueue(struct call *call, const _Atomic uint32_t *word, const void *mapped_word,
                   uint32_t least);
