/*
 * Ranks that leave or die. Either way, the calls that the rank had finished still complete on the
 * other ranks, and a call that needs more of it fails at once. A death also fails the communicator
 * without any such call, as soon as the finished ones are through. After an exit with status 0,
 * that also waits for all buffered messages (backlog.h). On the engine's thread.
 */
#pragma once

#include "daemon/engine/state/state.h"

/* For a rank on this node. Makes its leave event, for member_tell_left(). */
void member_leave(struct member *member);

/* For a rank on any node. Takes over the event. */
void engine_comm_note_leave(struct engine_comm *comm, struct leave_event *event);

/* Once a rank has died: fails the engine comm if there is nothing more to wait for. */
void engine_comm_check_dead(struct engine_comm *comm);

/*
 * Once a rank has gone, these fail the engine comm if a call under way needs it: one on that op
 * queue, or any if the member has asked. The engine does not see the other lanes' calls start.
 */
void member_check_leaves(const struct member *member, uint32_t op_queue);
void member_answer_about_leaves(const struct member *member);
