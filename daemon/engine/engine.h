/*
 * The thread that moves data. It runs every communicator's daemon lane, and it alone uses the
 * network. The control loop talks to it only through messages.
 */
#pragma once

#include "base/mailbox.h"
#include "daemon/net/net.h"

/* What the engine has to say goes to the control loop's mailbox. */
bool engine_start(struct mailbox *control);

/* All engine comms have closed. */
void engine_stop(void);

/* Hands over the net, once, before the first engine comm of several nodes. */
void engine_adopt_net(struct net *net);

/* Messages to the engine's thread, and from it. */
void engine_post(struct message *message, void (*run)(struct message *));
void engine_tell_control(struct message *message, void (*run)(struct message *));

/* On the engine's thread. */
struct net *engine_net(void);
