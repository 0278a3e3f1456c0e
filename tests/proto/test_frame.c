/* Framed messages and their descriptors, over a socket pair. */
#include "proto/client.pb-c.h"
#include "proto/frame.h"
#include "tests/proto/descriptor.h"
#include "tests/support/unit.h"

#include <errno.h>
#include <sys/socket.h>

static struct {
    int near, far;
    int descriptors;
} pair;

static int pair_open(void **state UNUSED)
{
    int sockets[2];
    pair.descriptors = descriptor_count();
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, sockets))
        return -1;
    pair.near = sockets[0];
    pair.far = sockets[1];
    return 0;
}

/* Fails if a descriptor leaked. */
static int pair_close(void **state UNUSED)
{
    close_fd(&pair.near);
    close_fd(&pair.far);
    return descriptor_count() != pair.descriptors;
}

static void send_marked(const char *text, off_t first_mark, size_t fd_count)
{
    int fds[FRAME_MAX_FDS] = FRAME_NO_FDS;
    for (size_t i = 0; i < fd_count; i++)
        fds[i] = descriptor_marked(first_mark + (off_t)i);
    assert_int_equal(frame_send(pair.far, (const uint8_t *)text, strlen(text), fds, fd_count),
                     strlen(text));
    for (size_t i = 0; i < fd_count; i++)
        close(fds[i]);
}

static void header_is_a_little_endian_length(void **state UNUSED)
{
    char topic[301] = "";
    memset(topic, 't', 300);
    Colld__Query query = COLLD__QUERY__INIT;
    query.topic = topic;
    uint8_t frame[307];
    assert_int_equal(frame_size(&query.base), sizeof frame);
    frame_pack(&query.base, frame);
    assert_memory_equal(frame, "\x2f\x01\0\0\x0a\xac\x02t", 8);
    assert_int_equal(frame_payload_size(frame), 303);
    assert_int_equal(frame_payload_size((const uint8_t *)"\xff\xff\xff\xff"), UINT32_MAX);
}

static void descriptors_come_with_the_first_byte(void **state UNUSED)
{
    uint8_t bytes[8];
    int fds[FRAME_MAX_FDS] = FRAME_NO_FDS;
    send_marked("ab", 0, 0);
    send_marked("cde", 10, FRAME_MAX_FDS);
    assert_int_equal(frame_receive(pair.near, bytes, 2, fds), 2);
    assert_int_equal(fds[0], -1);
    assert_int_equal(frame_receive(pair.near, bytes + 2, 1, fds), 1);
    for (int i = 0; i < FRAME_MAX_FDS; i++) {
        assert_int_equal(descriptor_mark(fds[i]), 10 + i);
        assert_int_equal(fcntl(fds[i], F_GETFD), FD_CLOEXEC);
        close_fd(&fds[i]);
    }
    assert_int_equal(frame_receive(pair.near, bytes + 3, 5, fds), 2);
    assert_int_equal(fds[0], -1);
    assert_memory_equal(bytes, "abcde", 5);
}

static void surplus_descriptors_are_closed(void **state UNUSED)
{
    uint8_t byte;
    int fds[FRAME_MAX_FDS] = FRAME_NO_FDS;
    send_marked("a", 10, 1);
    send_marked("b", 20, FRAME_MAX_FDS);
    assert_int_equal(frame_receive(pair.near, &byte, 1, fds), 1);
    assert_int_equal(frame_receive(pair.near, &byte, 1, fds), 1);
    assert_int_equal(descriptor_mark(fds[0]), 10);
    assert_int_equal(descriptor_mark(fds[1]), 20);
    for (int i = 0; i < FRAME_MAX_FDS; i++)
        close(fds[i]);
}

static void neither_end_blocks(void **state UNUSED)
{
    static uint8_t bytes[64 * KIB];
    int fds[FRAME_MAX_FDS] = FRAME_NO_FDS;
    assert_int_equal(frame_receive(pair.near, bytes, 1, fds), -1);
    assert_int_equal(errno, EAGAIN);
    while (frame_send(pair.far, bytes, sizeof bytes, NULL, 0) > 0)
        continue;
    assert_int_equal(errno, EAGAIN);
}

static void hang_up_raises_no_signal(void **state UNUSED)
{
    uint8_t byte = 0;
    int fds[FRAME_MAX_FDS] = FRAME_NO_FDS;
    close_fd(&pair.far);
    assert_int_equal(frame_receive(pair.near, &byte, 1, fds), 0);
    assert_int_equal(frame_send(pair.near, &byte, 1, NULL, 0), -1);
    assert_int_equal(errno, EPIPE);
}

#define pair_test(test) cmocka_unit_test_setup_teardown(test, pair_open, pair_close)

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(header_is_a_little_endian_length),
        pair_test(descriptors_come_with_the_first_byte),
        pair_test(surplus_descriptors_are_closed),
        pair_test(neither_end_blocks),
        pair_test(hang_up_raises_no_signal),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
