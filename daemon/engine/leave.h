/*
 * Ranks that leave or die. Either way, the calls that the rank had finished still complete on the
 * other ranks, and a call that needs more of it fails at once. A death also fails the communicator
 * without any such call, as soon as the finished ones are through. On the engine's thread.
 */
#pragma once

#include "daemon/engine/state/state.h"

/* For a rank on this node. Makes its leave event, for member_tell_left(). */
void member_leave(struct member *member);

/* For a rank on any node. Takes over the event. */
void engine_comm_note_leave(struct engine_comm *comm, struct leave_event *event);

/* Once a rank has died: fails the engine comm if its members have caught up, or time is up. */
void engine_comm_check_dead(struct engine_comm *comm);

/* Fails the engine comm if the member queue's current call needs a rank that has gone. */
void member_queue_check_leaves(const struct member_queue *member_queue);
