/*
 * The frames and records of TCP links, from a daemon that holds the auth token, to a net that has
 * transfers under way. That daemon's address leads nowhere, so the net calls nobody.
 */
#include "daemon/net/protocol/state.h"
#include "tests/fuzz/input.h"
#include "tests/support/check.h"

#include <endian.h>
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <semaphore.h>
#include <string.h>

#define LINKS 2
#define MOST_TRANSFERS 32
#define CHUNK_BYTES 24
#define RECORD_HEADER_BYTES 8

enum action { POST, SEND_FRAMES, SEND_WRITE, SEND_JUNK, REPLACE_LINK, CLOSE, ACTIONS };

struct far_link {
    int fd;
    uint64_t name;
    struct seal seal;
};

static struct net *net;
static uint64_t id; /* of the far daemon and the net comm; new for each input */
static uint64_t last_name;
static unsigned pending, closings;
static sem_t turned;

static void on_turn(UNUSED struct message *message)
{
    sem_post(&turned);
}

/* The progress thread polls between the two, and so has read what was sent before. */
static void net_catch_up(void)
{
    static struct message message;
    for (int i = 0; i < 2; i++) {
        handoff_post(&net->threads[0].handoff, &message, on_turn);
        while (sem_wait(&turned))
            continue;
    }
    net_poll(net);
}

static void record_send(const struct far_link *link, uint32_t length, uint32_t second,
                        const void *data, size_t bytes)
{
    uint32_t header[] = {htole32(length), htole32(second)};
    struct iovec parts[] = {{header, sizeof header}, {(void *)data, bytes}};
    sendmsg(link->fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, MSG_NOSIGNAL);
}

static void packet_send(const struct far_link *link, uint8_t *packet, size_t bytes)
{
    memcpy(packet, &(uint64_t){htole64(link->name)}, WIRE_LINK_BYTES);
    record_send(link, (uint32_t)bytes, ~(uint32_t)bytes, packet, bytes);
}

static void greeting_send(const struct far_link *link, const uint8_t *greeting, size_t bytes)
{
    uint8_t packet[WIRE_LINK_BYTES + SEAL_HELLO_BYTES];
    memcpy(packet + WIRE_LINK_BYTES, greeting, bytes);
    packet_send(link, packet, WIRE_LINK_BYTES + bytes);
}

static void link_open(struct far_link *link, bool trusts)
{
    const struct link_address *address = &net->profile.rails[0].address;
    uint8_t request[LINK_PRIVATE_DATA_BYTES];
    uint8_t answer[1 + RECORD_HEADER_BYTES + WIRE_LINK_BYTES + WIRE_PADDED_HELLO_BYTES];
    *link = (struct far_link){.fd = socket(AF_INET, SOCK_STREAM, 0), .name = ++last_name};
    private_data_encode(
        &(struct private_data){.version = WIRE_VERSION, .id = id, .link = link->name}, request);
    seal_sign_request(request, net->profile.auth_token);
    seal_start(&link->seal, true, trusts, net->profile.auth_token, request);
    CHECK(link->fd >= 0);
    setsockopt(link->fd, SOL_SOCKET, SO_LINGER, &(struct linger){true, 0}, sizeof(struct linger));
    setsockopt(link->fd, IPPROTO_TCP, TCP_NODELAY, &(int){true}, sizeof(int));
    /* libFuzzer's timer interrupts system calls. */
    CHECK_THAT(
        !TEMP_FAILURE_RETRY(connect(link->fd, (const void *)address->bytes, address->length)) ||
            errno == EISCONN,
        "cannot connect: %s", strerror(errno));
    CHECK(write(link->fd, request, sizeof request) == sizeof request);
    for (ssize_t have = 0, bytes = 0; have < (ssize_t)sizeof answer; have += bytes)
        CHECK((bytes = TEMP_FAILURE_RETRY(
                   read(link->fd, answer + have, sizeof answer - (size_t)have))) > 0);
    CHECK(seal_agree(&link->seal, answer + sizeof answer - WIRE_PADDED_HELLO_BYTES,
                     SEAL_HELLO_BYTES));
    greeting_send(link, link->seal.hello, SEAL_HELLO_BYTES);
    greeting_send(link, link->seal.proof, SEAL_PROOF_BYTES);
}

static void link_close(struct far_link *link)
{
    close_fd(&link->fd);
    seal_clear(&link->seal);
}

/* Fields take few values, so that frames meet each other and what is posted. */
static struct net_chunk chunk_invent(struct input *input, bool net_sends)
{
    uint8_t bits = input_byte(input);
    return (struct net_chunk){
        .label = {.seq = bits & 3, .sender = !net_sends, .receiver = net_sends},
        .bytes = CHUNK_BYTES * (bits >> 3 & 3),
        .eager = bits & 4};
}

/* Of a CTS that the net has lately sent. */
static uint32_t number_invent(struct input *input)
{
    uint8_t bits = input_byte(input);
    return (net->threads[0].last_number - (bits & 3)) | (bits & 4 ? NUMBER_ANNOUNCED : 0);
}

static size_t frame_invent(struct input *input, uint8_t *place, size_t room)
{
    static const uint8_t data[KIB];
    struct frame frame = {.type = 1 + input_byte(input) % FRAME_FAREWELL, .data = data};
    bool answers = frame.type == FRAME_PIECE || frame.type == FRAME_CANCEL;
    frame.net_comm = input_number(input, id);
    frame.link = last_name - input_byte(input) % 4;
    frame.chunk = chunk_invent(input, frame.type == FRAME_CTS || frame.type == FRAME_DONE);
    frame.cts = (struct cts){.target.imm_data = input_byte(input) % 4, input_byte(input) % 2};
    frame.number = answers ? number_invent(input) : (uint32_t)input_number(input, 1);
    frame.bytes = (uint32_t)input_number(input, CHUNK_BYTES);
    size_t length = frame_encode(&frame, place, room);
    if (length && input_byte(input) >= 224)
        place[input_byte(input) % length] ^= (uint8_t)input_number(input, 1);
    return length;
}

static void frames_send(struct far_link *link, struct input *input)
{
    uint8_t packet[KIB + SEAL_TAG_BYTES];
    size_t bytes = WIRE_PACKET_HEADER_BYTES;
    memcpy(packet + WIRE_LINK_BYTES, &(uint32_t){htole32((uint32_t)input_number(input, 0))}, 4);
    for (int frames = input_byte(input) % 4; frames > 0; frames--)
        bytes += frame_invent(input, packet + bytes, KIB - bytes);
    if (link->seal.is_on)
        CHECK(seal_close(&link->seal, packet + WIRE_LINK_BYTES, bytes - WIRE_LINK_BYTES));
    packet_send(link, packet, bytes + (link->seal.is_on ? SEAL_TAG_BYTES : 0));
}

static void on_done(struct net_transfer *transfer, UNUSED bool delivered)
{
    CHECK(pending-- > 0 && net_pool_destroy(transfer->pool));
    free(transfer->data);
    free(transfer);
}

static void transfer_post(struct net_comm *net_comm, struct input *input)
{
    uint8_t bits = input_byte(input);
    struct net_transfer *transfer = malloc(sizeof *transfer);
    CHECK(transfer);
    *transfer = (struct net_transfer){.chunk = chunk_invent(input, bits & 1), .done = on_done};
    struct net_buffer buffer = {.bytes = transfer->chunk.bytes};
    transfer->data = buffer.data = buffer.bytes ? calloc(1, buffer.bytes) : NULL;
    if (buffer.bytes && (bits & 2))
        CHECK(!net_pool_create(net, &buffer, &transfer->pool, &(struct error){0}));
    pending++;
    (bits & 1 ? net_send : net_receive)(net_comm, transfer);
}

static void on_failed(UNUSED void *context, UNUSED const struct net_fault *fault)
{
}

static void on_closed(UNUSED void *context)
{
    closings++;
}

static struct net_comm *net_comm_start(void)
{
    static const struct net_listener listener = {.failed = on_failed, .closed = on_closed};
    static const uint32_t node_of[] = {0, 1}, member_of[] = {0, 0};
    static struct net_member member;
    struct net_address addresses[2] = {*net_address(net)};
    struct node_profile far = net->profile;
    struct net_comm *net_comm = NULL;
    far.id = id;
    far.rails[0].address = (struct link_address){0};
    node_profile_encode(&far, &addresses[1]);
    struct net_comm_options options = {.id = id,
                                       .addresses = addresses,
                                       .node_count = 2,
                                       .size = 2,
                                       .node_of = node_of,
                                       .member_of = member_of,
                                       .members = &member,
                                       .member_count = 1,
                                       .doorbell = -1,
                                       .listener = &listener};
    CHECK(!net_comm_open(net, &options, &net_comm, &(struct error){0}));
    return net_comm;
}

static void action_play(struct net_comm **net_comm, struct far_link *links, struct input *input)
{
    static const uint8_t zeros[4 * CHUNK_BYTES];
    uint8_t bits = input_byte(input);
    struct far_link *link = &links[bits & 1];
    enum action action = (bits >> 1) % (2 * ACTIONS); /* half are frames */
    if (action == POST && *net_comm && pending < MOST_TRANSFERS) {
        transfer_post(*net_comm, input);
    } else if (action == SEND_WRITE) {
        uint32_t number = number_invent(input);
        record_send(link, 0, number, zeros, input_byte(input) % sizeof zeros);
    } else if (action == SEND_JUNK) {
        size_t bytes = input_byte(input);
        bytes = min_u64(bytes, input->size);
        send(link->fd, input->bytes, bytes, MSG_NOSIGNAL);
        *input = (struct input){input->bytes + bytes, input->size - bytes};
    } else if (action == REPLACE_LINK) {
        link_close(link);
        link_open(link, input_byte(input) % 2);
    } else if (action == CLOSE) {
        net_comm_close(*net_comm);
        *net_comm = NULL;
    } else {
        frames_send(link, input);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    static const struct net_options options = {
        .provider = "tcp", .interfaces = "127.0.0.1", .trusted_interfaces = "lo", .tcp_streams = 1};
    struct input input = {bytes, size};
    struct far_link links[LINKS];
    CHECK(net || (!sem_init(&turned, 0, 0) && !net_create(&options, &net, &(struct error){0})));
    id++;
    for (int i = 0; i < LINKS; i++)
        link_open(&links[i], input_byte(&input) % 2);
    net_catch_up();
    struct net_comm *net_comm = net_comm_start();
    for (; input.size; net_catch_up())
        action_play(&net_comm, links, &input);
    for (int i = 0; i < LINKS; i++)
        link_close(&links[i]);
    net_comm_close(net_comm);
    while (closings < id)
        net_catch_up();
    CHECK_THAT(!pending, "%u transfers outlived their net comm", pending);
    return 0;
}
