#include "tests/cli/ctl/canned.h"

#include "proto/rpc.h"

#include <stdio.h>
#include <sys/socket.h>

static void answer_once(int client, Colld__Reply *reply)
{
    static uint8_t frame[16 * KIB];
    assert_int_equal(recv(client, frame, FRAME_HEADER_BYTES, MSG_WAITALL), FRAME_HEADER_BYTES);
    size_t size = frame_payload_size(frame);
    assert_int_equal(recv(client, frame, size, MSG_WAITALL), size);
    Colld__Rpc *ask = colld__rpc__unpack(NULL, size, frame);
    reply->id = ask->id;
    colld__rpc__free_unpacked(ask, NULL);
    frame_pack(&reply->base, frame);
    assert_true(send(client, frame, frame_size(&reply->base), MSG_NOSIGNAL) > 0);
}

void canned_run(struct shell *shell, const char *json, const char *script)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/colld.sock", shell->folder);
    unlink(address.sun_path);
    CLEANUP(close_fd) int listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct timeval timeout = {.tv_sec = 30};
    if (listener < 0 || setsockopt(listener, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout) ||
        bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 1)) {
        fail_msg("cannot listen on %s", address.sun_path);
        return;
    }
    shell_start(shell, script);
    CLEANUP(close_fd) int client = accept(listener, NULL, NULL);
    if (client < 0) {
        fail_msg("%s", "nobody asked");
        return;
    }
    Colld__Reply reply = COLLD__REPLY__INIT;
    reply.body_case = COLLD__REPLY__BODY_HELLO;
    reply.hello = &(Colld__Hello)COLLD__HELLO__INIT;
    answer_once(client, &reply);
    reply.body_case = COLLD__REPLY__BODY_JSON;
    reply.json = (char *)json;
    answer_once(client, &reply);
    shell_finish(shell, 0);
}
