#include "tests/daemon/untrusted/raw_client.h"

#include <errno.h>
#include <netinet/in.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

static int socket_connect(const struct sockaddr *address, socklen_t length)
{
    struct timeval timeout = {.tv_sec = EVENTUALLY_WITHIN / SECOND};
    int fd = socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    CHECK(fd >= 0);
    CHECK(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout) == 0);
    CHECK(setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout) == 0);
    CHECK(connect(fd, address, length) == 0);
    return fd;
}

int raw_connect(const struct daemon *daemon)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    memcpy(address.sun_path, daemon->socket, sizeof address.sun_path);
    return socket_connect((struct sockaddr *)&address, sizeof address);
}

int raw_connect_to_port(const struct daemon *daemon)
{
    const char *colon = strchr(daemon->address, ':');
    CHECK(colon);
    struct sockaddr_in address = {AF_INET, htons((uint16_t)strtoul(colon + 1, NULL, 10)),
                                  .sin_addr = {htonl(INADDR_LOOPBACK)}};
    return socket_connect((struct sockaddr *)&address, sizeof address);
}

bool raw_send(int socket, const void *bytes, size_t size)
{
    ssize_t sent = send(socket, bytes, size, MSG_NOSIGNAL);
    CHECK_THAT(sent >= 0 || errno != EAGAIN, "the daemon neither reads nor hangs up");
    return sent == (ssize_t)size;
}

bool raw_send_message(int socket, const Colld__Rpc *ask)
{
    uint8_t frame[1024];
    size_t size = frame_size(&ask->base);
    CHECK(size <= sizeof frame);
    frame_pack(&ask->base, frame);
    return raw_send(socket, frame, size);
}

void raw_check_dropped(int socket, const char *word)
{
    char said[4096];
    size_t length = 0;
    ssize_t got;
    while ((got = recv(socket, said + length, sizeof said - length, 0)) > 0)
        length += (size_t)got;
    CHECK_THAT(got == 0 || errno == ECONNRESET, "the daemon did not hang up");
    CHECK(length < sizeof said);
    CHECK_THAT(memmem(said, length, word, strlen(word)), "the daemon did not say \"%s\"", word);
}

void raw_rpc(struct rpc_client *rpc, const struct daemon *daemon)
{
    struct error err;
    CHECK_THAT(!rpc_open(rpc, daemon->socket, &err), "%s", err.text);
}

Colld__Join raw_join_message(const char *name, uint32_t rank, uint32_t size)
{
    Colld__Join join = COLLD__JOIN__INIT;
    join.name = (char *)name;
    join.rank = rank;
    join.size = size;
    join.timeout_ms = EVENTUALLY_WITHIN / MILLISECOND;
    return join;
}

static void raw_ask(struct raw_rank *raw, Colld__Rpc *ask, Colld__Reply__BodyCase expected,
                    struct rpc_reply *answer)
{
    struct error err;
    CHECK_THAT(!rpc_call(&raw->rpc, ask, RPC_TIMEOUT, expected, answer, &err), "%s", err.text);
}

void raw_rank_join(struct raw_rank *raw, const struct daemon *daemon, Colld__Join *join)
{
    struct error err;
    CLEANUP(rpc_reply_clear) struct rpc_reply region = RPC_REPLY_INIT;
    *raw = (struct raw_rank){.joined = RPC_REPLY_INIT};
    raw_rpc(&raw->rpc, daemon);
    raw_ask(raw, RPC(ALLOCATE, allocate, MESSAGE(Allocate, allocate, RAW_REGION_BYTES)),
            COLLD__REPLY__BODY_REGION, &region);
    raw_ask(raw, RPC(JOIN, join, join), COLLD__REPLY__BODY_JOINED, &raw->joined);
    const Colld__Joined *joined = raw->joined.reply->joined;
    raw->region = region.reply->region->id;
    raw->handle = joined->handle;
    CHECK_THAT(
        !shm_map(&raw->shm, raw->joined.fds[0], (uint32_t)joined->n_local_ranks, join->size, &err),
        "%s", err.text);
    /* A client that could shrink either would make the daemon fault on it. */
    CHECK(ftruncate(region.fds[0], 0) < 0 && ftruncate(raw->joined.fds[0], 0) < 0);
}

void raw_rank_close(struct raw_rank *raw)
{
    shm_unmap(&raw->shm);
    rpc_reply_clear(&raw->joined);
    rpc_close(&raw->rpc);
}

struct request raw_rank_request(const struct raw_rank *raw)
{
    return (struct request){
        .signature = {.count = 100, .collective = COLLECTIVE_ALLREDUCE, .dtype = COLL_FLOAT32},
        .buffers = {{raw->region, 0, .count = 100},
                    {raw->region, RAW_REGION_BYTES / 2, .count = 100}},
        .timeout_ms = EVENTUALLY_WITHIN / MILLISECOND,
    };
}

void raw_rank_wake_daemon(const struct raw_rank *raw)
{
    CHECK(eventfd_write(raw->joined.fds[1], 1) == 0);
}
