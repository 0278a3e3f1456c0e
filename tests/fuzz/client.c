/* The client protocol: a rank with a region and a communicator sends any messages, then junk. */
#include "tests/fuzz/message.h"
#include "tests/fuzz/rig.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    struct input input = {bytes, size};
    struct raw_rank raw;
    Colld__Join join = raw_join_message("job", 0, 1);
    raw_rank_join(&raw, rig_daemon(), &join);
    const struct hint hints[] = {{"handle", .number = raw.handle},
                                 {"parent", .number = raw.handle},
                                 {"region", .number = raw.region},
                                 {"size", .number = 1 + input_byte(&input) % 3},
                                 {"count", .number = 100},
                                 {"collective", .number = COLLECTIVE_ALLREDUCE},
                                 {"name", .text = "other"},
                                 {"topic", .text = "status"},
                                 {"uuid", .text = "sixteen bytes..."},
                                 {0}};
    for (bool alive = true; alive && input_byte(&input) % 16;) {
        struct error err;
        Colld__Rpc *ask = message_invent(&colld__rpc__descriptor, &input, hints);
        ask->id = ask->id ? UINT64_MAX : 0; /* not to be taken for one of the rig's */
        alive = !rpc_send(&raw.rpc, ask, &err) && rig_await(&raw.rpc);
        colld__rpc__free_unpacked(ask, NULL);
    }
    rig_finish(raw.rpc.socket, &input);
    raw_rank_close(&raw);
    return 0;
}
