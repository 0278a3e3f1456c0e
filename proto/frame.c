#include "proto/frame.h"

#include <string.h>
#include <sys/socket.h>

union control {
    struct cmsghdr alignment;
    char bytes[CMSG_SPACE(FRAME_MAX_FDS * sizeof(int))];
};

size_t frame_size(const ProtobufCMessage *message)
{
    return FRAME_HEADER_BYTES + protobuf_c_message_get_packed_size(message);
}

void frame_pack(const ProtobufCMessage *message, uint8_t *frame)
{
    uint32_t size = (uint32_t)protobuf_c_message_pack(message, frame + FRAME_HEADER_BYTES);
    memcpy(frame, &size, sizeof size);
}

size_t frame_payload_size(const uint8_t header[FRAME_HEADER_BYTES])
{
    uint32_t size;
    memcpy(&size, header, sizeof size);
    return size;
}

ssize_t frame_send(int socket, const uint8_t *bytes, size_t size, const int *fds, size_t fd_count)
{
    union control control = {.bytes = {0}};
    struct iovec vector = {(void *)bytes, size};
    struct msghdr message = {.msg_iov = &vector, .msg_iovlen = 1};
    if (fd_count) {
        message.msg_control = control.bytes;
        message.msg_controllen = CMSG_SPACE(fd_count * sizeof(int));
        control.alignment.cmsg_level = SOL_SOCKET;
        control.alignment.cmsg_type = SCM_RIGHTS;
        control.alignment.cmsg_len = CMSG_LEN(fd_count * sizeof(int));
        memcpy(CMSG_DATA(&control.alignment), fds, fd_count * sizeof(int));
    }
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
}

// NOLINTNEXTLINE(readability-non-const-parameter): written through the iovec
ssize_t frame_receive(int socket, uint8_t *bytes, size_t size, int fds[FRAME_MAX_FDS])
{
    size_t room = 0;
    for (int i = 0; i < FRAME_MAX_FDS; i++)
        room += fds[i] < 0;
    union control control;
    struct iovec vector = {bytes, size};
    struct msghdr message = {.msg_iov = &vector,
                             .msg_iovlen = 1,
                             .msg_control = control.bytes,
                             .msg_controllen = CMSG_LEN(room * sizeof(int))};
    ssize_t received = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    struct cmsghdr *header = received > 0 ? CMSG_FIRSTHDR(&message) : NULL;
    if (!header || header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS)
        return received;
    size_t count = (header->cmsg_len - CMSG_LEN(0)) / sizeof(int);
    for (size_t i = 0, taken = 0; i < FRAME_MAX_FDS && taken < count; i++)
        if (fds[i] < 0)
            memcpy(&fds[i], CMSG_DATA(header) + taken++ * sizeof(int), sizeof(int));
    return received;
}
