/*
 * Where ranks wait until all of their communicator has asked to join, as in NCCL's bootstrap. A
 * rendezvous checks that they agree, fills vacancies with spares, and names the missing ranks if
 * time runs out. The first join request creates it, and it frees itself when the communicator forms
 * or the join fails. It runs on the control loop.
 */
#pragma once

#include "daemon/coordinator/node_conn.h"

/* Returns false if the request is invalid. */
bool rendezvous_join(struct node_conn *node_conn, const Colld__Peer__JoinRequest *request);
void rendezvous_withdraw(struct node_conn *node_conn, const Colld__Peer__Withdraw *withdraw);

/* Tells a RAS query which ranks a join or a shrink still waits for. */
void rendezvous_answer(struct node_conn *node_conn, const Colld__Peer__Question *question);

/* A newer process has taken the address, so the ranks that have come by it are to meet there. */
void rendezvous_send_all_away(void);

/* Fails every rendezvous in which the node has a rank. */
void rendezvous_lose_node(struct node_conn *node_conn, const char *why);
