/* The protocol between daemons, from a stranger, from a node and from a coordinator. */
#include "tests/fuzz/message.h"
#include "tests/fuzz/talk.h"

enum role { STRANGER, NODE, COORDINATOR, ROLE_COUNT };

/* Each message is followed by a heartbeat, whose answer shows that the daemon has taken it. */
static void talk_freely(struct talk *talk, struct input *input)
{
    for (bool alive = true; alive && input_byte(input) % 16;) {
        const struct hint hints[] = {{"communicator", .number = talk->communicator},
                                     {"join_id", .number = talk->join_id},
                                     {"join_ids", .number = talk->join_id},
                                     {"protocol", .number = PEER_PROTOCOL},
                                     {"size", .number = 1 + input_byte(input) % 3},
                                     {"name", .text = "job"},
                                     {"net_address", .text = "address"},
                                     {0}};
        Colld__Peer__Message *message =
            message_invent(&colld__peer__message__descriptor, input, hints);
        talk_send(talk, message);
        colld__peer__message__free_unpacked(message, NULL);
        if (!talk->encrypted)
            continue;
        talk_send(talk, PEER_MESSAGE(HEARTBEAT, heartbeat,
                                     &(Colld__Peer__Heartbeat)COLLD__PEER__HEARTBEAT__INIT));
        alive = talk_await(talk, PEER_BODY(HEARTBEAT));
    }
    rig_finish(talk->socket, input);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    static uint64_t id; /* new each time, since the engine may still be at the last input's ping */
    id = hash_mix(id, 1);
    struct input input = {bytes, size};
    enum role role = input_byte(&input) % ROLE_COUNT;
    struct talk talk = {.communicator = id, .join_id = 1};
    struct rpc_client rpc;
    raw_rpc(&rpc, rig_daemon());
    rig_admit_rank(role == COORDINATOR ? id : 0);
    if (role == COORDINATOR) {
        Colld__Join join = raw_join_message("job", 0, 1 + input_byte(&input) % 2);
        join.coordinator = (char *)rig_address();
        CHECK(!rpc_send(&rpc, RPC(JOIN, join, &join), &(struct error){0}));
    }
    talk_connect(&talk, role != COORDINATOR);
    if (role != STRANGER)
        talk_greet(&talk, role == NODE);
    if (role == COORDINATOR)
        CHECK(talk_await(&talk, PEER_BODY(JOIN_REQUEST)));
    talk_freely(&talk, &input);
    talk_close(&talk);
    rig_finish(rpc.socket, &(struct input){bytes, 0});
    rpc_close(&rpc);
    return 0;
}
