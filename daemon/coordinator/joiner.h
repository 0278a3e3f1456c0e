/*
 * A rank that waits at the coordinator for its communicator to form, and the key under which it
 * waits. These are plain values, held by a rendezvous or a proposal.
 */
#pragma once

#include "daemon/coordinator/node_conn.h"

#include <string.h>

/* What ranks must have in common to meet. */
struct rendezvous_key {
    uint64_t launch; /* as in a JoinRequest; spares have none, and match any */
    uint32_t user;
    bool remote;
    char name[MAX_NAME_BYTES + 1], token[MAX_NAME_BYTES + 1];
};

static inline bool rendezvous_key_equal_but_for_launch(const struct rendezvous_key *first,
                                                       const struct rendezvous_key *second)
{
    return first->user == second->user && first->remote == second->remote &&
           !strcmp(first->name, second->name) && !strcmp(first->token, second->token);
}

static inline bool rendezvous_key_equal(const struct rendezvous_key *first,
                                        const struct rendezvous_key *second)
{
    return first->launch == second->launch && rendezvous_key_equal_but_for_launch(first, second);
}

struct joiner {
    struct list of_node_conn;
    struct node_conn *node_conn; /* NULL until the rank has asked to join */
    struct rendezvous *rendezvous;
    uint64_t join_id, timeout_ms;
    uint32_t pid, parent_pid;
};
