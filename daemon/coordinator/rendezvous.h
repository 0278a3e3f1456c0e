/*
 * Where ranks wait until all of their communicator has asked to join, as in NCCL's bootstrap. A
 * rendezvous checks that they agree, and has spares fill its vacancies. The first join request
 * creates it (waiting.h), and it is freed when the communicator forms or the join fails. It runs on
 * the control loop.
 */
#pragma once

#include "daemon/coordinator/node_conn.h"

/* Returns false if the request is invalid. */
bool rendezvous_join(struct node_conn *node_conn, const Colld__Peer__JoinRequest *request);
void rendezvous_withdraw(struct node_conn *node_conn, const Colld__Peer__Withdraw *withdraw);

/* Has all ranks that have come over the network ask again. */
void rendezvous_send_all_away(void);

/* Fails every rendezvous in which the node has a rank. */
void rendezvous_lose_node(struct node_conn *node_conn, const char *why);
