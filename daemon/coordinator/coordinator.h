/*
 * The coordinator's part. Ranks that enrol at one rendezvous are a *gathering*. Once
 * it is complete it becomes a *conference* of their nodes, and the name is free again.
 */
#pragma once

#include "daemon/cluster/control_conn.h"

#include <string.h>

/* A node, as its coordinator sees it. */
struct downlink {
    struct peer peer;
    struct list node;
    struct list stranger; /* until it has greeted */
    struct list enrolments, attendees, delegates;
    size_t enrolment_count;
    struct net_card card;
    char address[ENDPOINT_TEXT_SIZE]; /* where it would coordinate */
    struct echo *echo;                /* if the connection serves a ping */
};

/* Takes note of how to reach the node. Returns false if that is invalid. */
bool downlink_introduce(struct downlink *downlink, const ProtobufCBinaryData *card,
                        const char *address);

/* Answers the wish with this ticket. */
void downlink_refuse(struct downlink *downlink, uint64_t ticket, const struct fault *fault);

/* These take the socket. */
bool coordinator_accept(int socket);
void coordinator_accept_remote(int socket);
void coordinator_close(void);

/* How other nodes reach this daemon, as a dialer takes it; empty if it does not listen. */
const char *coordinator_address(char text[ENDPOINT_TEXT_SIZE]);

/* What ranks must have in common to meet. */
struct rendezvous {
    uint64_t launch; /* as in Enrol; spares have none, and suit any */
    uint32_t user;
    bool remote;
    char name[MAX_NAME_BYTES + 1], token[MAX_NAME_BYTES + 1];
};

static inline bool rendezvous_equal_but_for_launch(const struct rendezvous *first,
                                                   const struct rendezvous *second)
{
    return first->user == second->user && first->remote == second->remote &&
           !strcmp(first->name, second->name) && !strcmp(first->token, second->token);
}

static inline bool rendezvous_equal(const struct rendezvous *first, const struct rendezvous *second)
{
    return first->launch == second->launch && rendezvous_equal_but_for_launch(first, second);
}

struct enrolment {
    struct list of_downlink;
    struct downlink *downlink; /* NULL until the rank has enrolled */
    struct gathering *gathering;
    uint64_t ticket;
    uint32_t pid;
};

/* gathering.c */
bool gathering_enrol(struct downlink *downlink, const Colld__Peer__Enrol *enrol);
void gathering_withdraw(struct downlink *downlink, const Colld__Peer__Withdraw *withdraw);
void gathering_answer(struct downlink *downlink, const Colld__Peer__Question *question);
void gatherings_lose(struct downlink *downlink, const char *why);

/* A communicator that is ready to form. */
struct proposal {
    uint64_t id;
    const char *name;
    const struct enrolment *enrolments; /* [rank] */
    uint32_t size;
    struct table wishes;
    uint32_t *left_out; /* by a shrink, as ranks of the old communicator */
    size_t left_out_count;
    const struct rendezvous *claims; /* unless its ranks are sure to be one job; see claim.h */
};

/* conference.c */
coll_status conference_form(const struct proposal *proposal, struct fault *fault);
/* Fails it for good, and returns true, unless it has failed or lost a rank already. */
bool conference_contest(uint64_t id, const struct fault *fault);
bool conference_receive(struct downlink *downlink, const Colld__Peer__Message *message);
void conferences_lose(struct downlink *downlink, const char *why);
