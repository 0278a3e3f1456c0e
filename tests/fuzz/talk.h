/* The fuzzer's end of a control connection. Its calls block. */
#pragma once

#include "daemon/cluster/conn/control_conn.h"
#include "tests/fuzz/rig.h"

struct talk {
    int socket, owner_socket;
    struct cipher cipher;
    bool encrypted;
    uint64_t id_part;               /* 0 if the connection is not to be resumed */
    uint64_t id;                    /* after the greeting */
    uint64_t communicator, join_id; /* the last that the daemon named */
};

#define PEER_MESSAGE(body, member, value)                                                          \
    (&(Colld__Peer__Message){PROTOBUF_C_MESSAGE_INIT(&colld__peer__message__descriptor),           \
                             .body_case = PEER_BODY(body), .member = (value)})

/* Calls the daemon, or else takes its call. */
void talk_connect(struct talk *talk, bool caller);
void talk_greet(struct talk *talk, bool caller);
void talk_close(struct talk *talk);

void talk_send(struct talk *talk, const Colld__Peer__Message *message);

/* NULL, or false, once the daemon has hung up. */
Colld__Peer__Message *talk_receive(struct talk *talk);
bool talk_await(struct talk *talk, Colld__Peer__Message__BodyCase awaited);
