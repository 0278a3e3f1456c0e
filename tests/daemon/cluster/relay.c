/*
 * test-cluster-relay FAULT PORT: a faulty network between two of a test's daemons.
 *
 * It prints a loopback port, and relays one connection from there to PORT, frame by frame. What
 * each end sent is kept in the files "caller" and "callee". The fault hits what the callee sends,
 * whose frames are its greeting, its proof, and then the first real message. Heartbeats do not
 * count.
 *
 * With the fault "chop" it relays any number of connections, one at a time, and ends each by
 * swallowing a frame from either end. The third also gets the fault "version". With "lengthen" it
 * relays any number at once, and flips a bit in the length of the first caller's answer to the
 * first real message.
 */
#include "proto/frame.h"
#include "proto/peer.pb-c.h"

#include <err.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>

enum { GREETING = 1, PROOF, FIRST_MESSAGE, FIRST_START, SECOND_FORM, SECOND_START };

#define MOST_HEARTBEAT_BYTES 30
#define FRAMES_TO_RESUME 6

struct end {
    int socket, record;
    unsigned frames;
    size_t size; /* of the latest frame */
    uint8_t frame[64 * KIB];
};

static struct end caller, callee;

static void end_read(struct end *end)
{
    if (recv(end->socket, end->frame, FRAME_HEADER_BYTES, MSG_WAITALL) != FRAME_HEADER_BYTES)
        exit(EXIT_SUCCESS);
    size_t payload = frame_payload_size(end->frame);
    end->size = FRAME_HEADER_BYTES + payload;
    end->frames += payload > MOST_HEARTBEAT_BYTES;
    if (end->size > sizeof end->frame ||
        recv(end->socket, end->frame + FRAME_HEADER_BYTES, payload, MSG_WAITALL) !=
            (ssize_t)payload ||
        write(end->record, end->frame, end->size) < 0)
        errx(EXIT_FAILURE, "cannot relay a frame of %zu bytes", end->size);
}

static void end_pass(const struct end *from, const struct end *to)
{
    send(to->socket, from->frame, from->size, MSG_NOSIGNAL);
}

static void greeting_postdate(struct end *end)
{
    Colld__Peer__Message *message = colld__peer__message__unpack(
        NULL, end->size - FRAME_HEADER_BYTES, end->frame + FRAME_HEADER_BYTES);
    message->hello->protocol = 99;
    end->size = frame_size(&message->base);
    frame_pack(&message->base, end->frame);
    colld__peer__message__free_unpacked(message, NULL);
}

static void callee_pass(const char *fault)
{
    if (!strcmp(fault, "silence"))
        return;
    if (!strcmp(fault, "garbage"))
        memset(callee.frame, 0x7f, callee.size);
    if (!strcmp(fault, "version") && callee.frames == GREETING)
        greeting_postdate(&callee);
    if (!strcmp(fault, "reflect") && callee.frames == GREETING) {
        end_pass(&callee, &caller);
        while (caller.frames < PROOF)
            end_read(&caller);
        end_pass(&caller, &caller);
        return;
    }
    if (!strcmp(fault, "second-start") && callee.frames == SECOND_START)
        exit(EXIT_SUCCESS);
    if (callee.frames != FIRST_MESSAGE)
        fault = "none";
    if (!strcmp(fault, "flip"))
        callee.frame[callee.size / 2] ^= 1;
    if (!strcmp(fault, "repeat"))
        end_pass(&callee, &caller);
    if (!strcmp(fault, "oversize"))
        memset(callee.frame, 0x7f, FRAME_HEADER_BYTES);
    if (!strcmp(fault, "truncate"))
        callee.size = FRAME_HEADER_BYTES + 1;
    end_pass(&callee, &caller);
    if (!strcmp(fault, "truncate"))
        shutdown(caller.socket, SHUT_WR);
}

static int listener_open(void)
{
    struct sockaddr_in address = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (listener < 0 || bind(listener, (struct sockaddr *)&address, sizeof address) ||
        listen(listener, 16) ||
        getsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof address}))
        err(EXIT_FAILURE, "cannot listen");
    printf("%u\n", ntohs(address.sin_port));
    fflush(stdout);
    return listener;
}

static void ends_open(int listener, uint16_t port)
{
    struct sockaddr_in address = {AF_INET, htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
    caller.socket = accept(listener, NULL, NULL);
    callee.socket = socket(AF_INET, SOCK_STREAM, 0);
    if (caller.socket < 0 || callee.socket < 0 ||
        connect(callee.socket, (struct sockaddr *)&address, sizeof address))
        err(EXIT_FAILURE, "cannot connect");
    setsockopt(caller.socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(callee.socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    caller.record = creat("caller", 0600);
    callee.record = creat("callee", 0600);
}

static void frames_relay(const char *fault, uint64_t count)
{
    for (;;) {
        struct pollfd ready[] = {{caller.socket, POLLIN, 0}, {callee.socket, POLLIN, 0}};
        poll(ready, ARRAY_SIZE(ready), -1);
        end_read(ready[0].revents ? &caller : &callee);
        if (!count--)
            exit(EXIT_SUCCESS);
        if (ready[0].revents && !strcmp(fault, "lengthen") && callee.frames >= FIRST_MESSAGE) {
            caller.frame[2] ^= 1;
            fault = "none";
        }
        if (ready[0].revents)
            end_pass(&caller, &callee);
        else
            callee_pass(fault);
    }
}

int main(int argc, char **argv)
{
    if (argc != 3)
        errx(EXIT_FAILURE, "usage: test-cluster-relay FAULT PORT");
    int listener = listener_open();
    bool chops = !strcmp(argv[1], "chop"), lengthens = !strcmp(argv[1], "lengthen");
    for (uint64_t number = 1;; number++) {
        ends_open(listener, (uint16_t)strtoul(argv[2], NULL, 10));
        if (!chops && !lengthens)
            frames_relay(argv[1], UINT64_MAX);
        bool is_child = !fork();
        if (is_child && lengthens)
            frames_relay(number == 1 ? argv[1] : "none", UINT64_MAX);
        if (is_child) /* Only the first handshake is sure to get through. */
            frames_relay(number == 3 ? "version" : "none",
                         (number == 1) * FRAMES_TO_RESUME +
                             hash_mix(number, 1) % (4 * FRAMES_TO_RESUME));
        int *fds[] = {&caller.socket, &callee.socket, &caller.record, &callee.record};
        for (size_t i = 0; i < ARRAY_SIZE(fds); i++)
            close_fd(fds[i]);
        if (chops)
            wait(NULL);
    }
}
