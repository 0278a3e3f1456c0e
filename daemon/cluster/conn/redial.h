/*
 * Mends a control connection whose socket has broken or gone silent. A redial calls the other end
 * again and again, each time on a new connection with new keys, and asks whether it still holds
 * the old one. The end that made the old one then carries it on over the new socket. The other end
 * only asks, so that it need not wait for a daemon that has gone. If the call is refused, or the
 * answer is no, the connection is lost at once; otherwise its heartbeat sets the limit.
 *
 * The NIC that the connection used may have died. So if the coordinator has several addresses, a
 * *detour* tries each of them in turn, beside the redial. Only its success counts.
 *
 * The connection owns its redial, on the control loop.
 */
#pragma once

#include "daemon/cluster/conn/control_conn.h"

struct redial;

/* NULL if memory runs out. Nothing happens to the connection before the loop runs again. */
struct redial *redial_new(struct control_conn *owner);

/* Takes NULL. */
void redial_free(struct redial *redial);

/* Takes the other end's advertised address, or an empty string if it has none. */
void redial_set_advertised(struct control_conn *conn, const char *advertised);

/* Tells the end that called of this daemon's advertised address, if that is a list. */
void redial_offer_detours(struct control_conn *conn, const char *advertised);

/* Answers another daemon's redial, which has called on `conn`. That may be lost on return. */
void redial_answer(struct control_conn *conn, const Colld__Peer__Resume *question);
