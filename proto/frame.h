/*
 * The framing of messages on colld's stream sockets. A frame is a 32-bit little-endian length and
 * one protobuf message of that length.
 */
#pragma once

#include "base/util.h"

#include <protobuf-c/protobuf-c.h>
#include <sys/types.h>

#define FRAME_HEADER_BYTES 4
#define FRAME_MAX_FDS 3
#define FRAME_NO_FDS {-1, -1, -1}

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "frames are little-endian");

size_t frame_size(const ProtobufCMessage *message);
void frame_pack(const ProtobufCMessage *message, uint8_t *frame);
size_t frame_payload_size(const uint8_t header[FRAME_HEADER_BYTES]);

/*
 * Like send() and recv(), without blocking or raising SIGPIPE. Descriptors travel with the first
 * byte of their frame. Those received fill the entries of fds that are negative, and the kernel
 * drops any more.
 */
ssize_t frame_send(int socket, const uint8_t *bytes, size_t size, const int *fds, size_t fd_count);
ssize_t frame_receive(int socket, uint8_t *bytes, size_t size, int fds[FRAME_MAX_FDS]);
