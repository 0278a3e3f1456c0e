/*
 * The coordinator's part. Ranks that enrol under one user, name and token are a *gathering*. Once
 * it is complete it becomes a *conference* of their nodes, and the name is free again.
 */
#pragma once

#include "daemon/service/peer.h"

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
    const char *name;
    const struct enrolment *enrolments; /* [rank] */
    uint32_t size;
    struct table wishes;
    uint32_t *left_out; /* by a shrink, as ranks of the old communicator */
    size_t left_out_count;
};

/* conference.c */
coll_status conference_form(const struct proposal *proposal, struct fault *fault);
bool conference_receive(struct downlink *downlink, const Colld__Peer__Message *message);
void conferences_lose(struct downlink *downlink, const char *why);
