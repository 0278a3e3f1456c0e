#include "tests/proto/fake_daemon.h"

#include "tests/proto/descriptor.h"
#include "tests/support/unit.h"

#include <stdio.h>
#include <sys/socket.h>

static void limit_waits(int socket)
{
    struct timeval limit = {.tv_sec = 60};
    assert_false(setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit));
    assert_false(setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit));
}

void fake_listen(struct fake_daemon *fake)
{
    *fake = (struct fake_daemon){.folder = "/tmp/colld-rpc-XXXXXX", .socket = -1};
    assert_non_null(mkdtemp(fake->folder));
    snprintf(fake->path, sizeof fake->path, "%s/socket", fake->folder);
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    memcpy(address.sun_path, fake->path, sizeof fake->path);
    fake->listener = socket(AF_UNIX, SOCK_STREAM, 0);
    if (fake->listener < 0)
        abort();
    limit_waits(fake->listener);
    assert_false(bind(fake->listener, (struct sockaddr *)&address, sizeof address));
    assert_false(listen(fake->listener, 1));
}

void fake_accept(struct fake_daemon *fake)
{
    fake->socket = accept(fake->listener, NULL, NULL);
    limit_waits(fake->socket);
}

void fake_close(struct fake_daemon *fake)
{
    close_fd(&fake->socket);
    close_fd(&fake->listener);
    unlink(fake->path);
    rmdir(fake->folder);
}

Colld__Rpc *fake_read(struct fake_daemon *fake)
{
    uint8_t header[FRAME_HEADER_BYTES];
    assert_int_equal(recv(fake->socket, header, sizeof header, MSG_WAITALL), sizeof header);
    size_t size = frame_payload_size(header);
    CLEANUP(free_pointer) uint8_t *payload = malloc(size);
    assert_int_equal(recv(fake->socket, payload, size, MSG_WAITALL), size);
    Colld__Rpc *ask = colld__rpc__unpack(NULL, size, payload);
    assert_non_null(ask);
    return ask;
}

uint64_t fake_read_id(struct fake_daemon *fake)
{
    Colld__Rpc *ask = fake_read(fake);
    uint64_t id = ask->id;
    colld__rpc__free_unpacked(ask, NULL);
    return id;
}

void fake_write(struct fake_daemon *fake, const void *bytes, size_t size)
{
    assert_int_equal(send(fake->socket, bytes, size, MSG_NOSIGNAL), size);
}

void fake_reply(struct fake_daemon *fake, const Colld__Reply *reply, off_t mark)
{
    size_t size = frame_size(&reply->base);
    CLEANUP(free_pointer) uint8_t *frame = malloc(size);
    CLEANUP(close_fd) int fd = mark ? descriptor_marked(mark) : -1;
    frame_pack(&reply->base, frame);
    assert_int_equal(frame_send(fake->socket, frame, 1, &fd, mark != 0), 1);
    fake_write(fake, frame + 1, size - 1);
}
