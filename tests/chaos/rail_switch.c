/*
 * Frames come with a virtio header, so they keep the size and the unfinished checksum that they had
 * in the sender's kernel. The receiver's therefore takes a changed one for good.
 */
#include "tests/chaos/rail_switch.h"

#include <linux/if_packet.h>
#include <linux/virtio_net.h>
#include <net/ethernet.h>
#include <net/if.h>
#include <netinet/ip.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/mman.h>

#define CABLES (RAILS * NODES)
#define SOCKET_BUFFER_BYTES (4 << 20)

enum slot_state { EMPTY, ARMED, HIT };

static struct controls {
    _Atomic enum direction drops[CABLES];
    _Atomic uint64_t bytes[CABLES];
    _Atomic enum slot_state states[2];
    struct strike strikes[2];
} *controls;

static pid_t forwarder;

/* The child's. */
static struct pollfd sockets[CABLES];
static uint16_t newest_port; /* of the last connection to open since a strike hit */
static struct {
    struct virtio_net_hdr offloads;
    struct ether_header ethernet;
    union {
        struct iphdr ip;
        uint8_t payload[IP_MAXPACKET];
    };
} frame;

_Static_assert(offsetof(__typeof__(frame), ip) == sizeof(frame.offloads) + ETH_HLEN, "no padding");

static int cable_index(struct cable cable)
{
    return cable.rail * NODES + cable.node;
}

static int cable_open(int index)
{
    char name[IF_NAMESIZE];
    snprintf(name, sizeof name, "%c-rail%d", 'a' + index % NODES, index / NODES);
    struct sockaddr_ll address = {.sll_family = AF_PACKET,
                                  .sll_protocol = htons(ETH_P_ALL),
                                  .sll_ifindex = (int)if_nametoindex(name)};
    int fd = socket(AF_PACKET, SOCK_RAW | SOCK_NONBLOCK, 0), on = 1, room = SOCKET_BUFFER_BYTES;
    CHECK_THAT(fd >= 0 && address.sll_ifindex &&
                   !setsockopt(fd, SOL_PACKET, PACKET_VNET_HDR, &on, sizeof on) &&
                   !setsockopt(fd, SOL_PACKET, PACKET_IGNORE_OUTGOING, &on, sizeof on) &&
                   !setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &room, sizeof room) &&
                   !setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &room, sizeof room) &&
                   !bind(fd, (struct sockaddr *)&address, sizeof address),
               "cannot open a packet socket on %s", name);
    return fd;
}

static void segment_strike(struct tcphdr *tcp, uint8_t *data, size_t bytes)
{
    int slot = controls->states[0] != ARMED;
    struct strike *strike = &controls->strikes[slot];
    if (controls->states[slot] != ARMED ||
        (strike->at_handshake && tcp->source != newest_port && tcp->dest != newest_port) ||
        strike->skip-- > 0 ||
        !atomic_compare_exchange_strong(&controls->states[slot], &(enum slot_state){ARMED}, HIT))
        return;
    if (strike->kind == STRIKE_RESET)
        tcp->rst = 1;
    else
        data[strike->place / 8 % bytes] ^= 1 << strike->place % 8;
    newest_port = 0;
}

/* Returns how much TCP data the frame has. */
static size_t frame_inspect(void)
{
    if (frame.ethernet.ether_type != htons(ETHERTYPE_IP) || frame.ip.protocol != IPPROTO_TCP)
        return 0;
    struct tcphdr *tcp = (struct tcphdr *)(frame.payload + 4UL * frame.ip.ihl);
    size_t start = 4UL * (frame.ip.ihl + tcp->doff), bytes = ntohs(frame.ip.tot_len) - start;
    if (tcp->syn && !tcp->ack)
        newest_port = tcp->source;
    if (bytes && (frame.offloads.flags & VIRTIO_NET_HDR_F_NEEDS_CSUM))
        segment_strike(tcp, frame.payload + start, bytes);
    return bytes;
}

/* The last byte of a node's hardware address is its number. */
static void frame_forward(int from, size_t length)
{
    const uint8_t *destination = frame.ethernet.ether_dhost;
    for (int node = 0; node < NODES && !(controls->drops[from] & FROM_NODE); node++) {
        int to = cable_index((struct cable){node, from / NODES});
        bool is_broadcast = destination[0] & 1;
        if (to == from || (!is_broadcast && destination[ETH_ALEN - 1] != node) ||
            (controls->drops[to] & TO_NODE))
            continue;
        size_t bytes = frame_inspect();
        controls->bytes[from] += bytes;
        controls->bytes[to] += bytes;
        send(sockets[to].fd, &frame, length, 0);
    }
}

static _Noreturn void forwarder_run(void)
{
    for (int i = 0; i < CABLES; i++)
        sockets[i] = (struct pollfd){.fd = cable_open(i), .events = POLLIN};
    for (;;) {
        poll(sockets, ARRAY_SIZE(sockets), -1);
        for (int i = 0; i < CABLES; i++) {
            ssize_t length = sockets[i].revents ? recv(sockets[i].fd, &frame, sizeof frame, 0) : 0;
            if (length > 0)
                frame_forward(i, (size_t)length);
        }
    }
}

void rail_switch_start(void)
{
    controls =
        mmap(NULL, sizeof *controls, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(controls != MAP_FAILED);
    if (!(forwarder = process_fork()))
        forwarder_run();
}

void rail_switch_stop(void)
{
    process_kill(forwarder);
}

void rail_switch_drop(struct cable cable, enum direction directions)
{
    controls->drops[cable_index(cable)] = directions;
}

uint64_t rail_switch_bytes(struct cable cable)
{
    return controls->bytes[cable_index(cable)];
}

void rail_switch_arm(int slot, struct strike strike)
{
    controls->strikes[slot] = strike;
    controls->states[slot] = ARMED;
}

bool rail_switch_disarm(int slot)
{
    return atomic_exchange(&controls->states[slot], EMPTY) == HIT;
}
