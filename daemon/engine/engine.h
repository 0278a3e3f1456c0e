/*
 * The engine is the thread that moves data. It runs every communicator's daemon lane, and it owns
 * the net. There is one for the process. The control loop starts and stops it, and talks
 * to it only through messages: engine_comm.h has those for a communicator.
 *
 * A call passes through intake.h, engine_queue.h and operation/operation.h, in that order.
 * state/state.h explains the terms.
 */
#pragma once

#include "base/mailbox.h"
#include "daemon/net/net.h"

/* `control` is the control loop's mailbox. */
bool engine_start(struct mailbox *control);

/* Only after all engine comms have closed. */
void engine_stop(void);

/* Hands over the net, before the first engine comm of several nodes. */
void engine_adopt_net(struct net *net);

/* On the engine's thread, while no net comm is open. The caller then owns the net. */
void engine_give_up_net(void);

/* Messages to the engine's thread, and from it. */
void engine_post(struct message *message, void (*run)(struct message *));
void engine_tell_control(struct message *message, void (*run)(struct message *));

/* On the engine's thread. NULL before engine_adopt_net(). */
struct net *engine_net(void);
