#include "tests/fuzz/rig.h"

#include "daemon/cluster/conn/connector.h"
#include "daemon/core/service.h"
#include "daemon/core/state_folder.h"
#include "daemon/lifecycle.h"
#include "daemon/net/net.h"

#include <errno.h>
#include <sys/mman.h>

#define GUARD_BYTES (64 * KIB)

static struct {
    char folder[32], address[ADDRESS_TEXT_SIZE];
    struct daemon daemon;
    struct config_source source;
    struct config config;
    int listener;
    _Atomic uint64_t self;
} rig = {.folder = "/tmp/colld-fuzz.XXXXXX"};

// NOLINTBEGIN(bugprone-reserved-identifier,cert-*): the linker's names
__typeof__(connector_start) __real_connector_start, __wrap_connector_start;
__typeof__(net_comm_open) __wrap_net_comm_open;
__typeof__(mmap) __real_mmap, __wrap_mmap;
__typeof__(munmap) __real_munmap, __wrap_munmap;
__typeof__(_exit) __wrap__exit;
__typeof__(sigfillset) __real_sigfillset, __wrap_sigfillset;

coll_status __wrap_connector_start(struct connector **connector, const char *address,
                                   uint64_t timeout, connector_done *done, void *context,
                                   struct error *err)
{
    if (strcmp(address, rig.address) != 0)
        return error_set(err, COLL_ERR_NETWORK, "the fuzzer calls nobody");
    return __real_connector_start(connector, address, timeout, done, context, err);
}

coll_status __wrap_net_comm_open(UNUSED struct net *net, const struct net_comm_options *options,
                                 struct net_comm **net_comm, struct error *err)
{
    *net_comm = NULL;
    return options->id && options->id == rig.self
               ? COLL_OK
               : error_set(err, COLL_ERR_NETWORK, "the fuzzer links to nobody");
}

void *__wrap_mmap(void *hint, size_t bytes, int protection, int flags, int fd, off_t offset)
{
    CHECK(!hint);
    char *base = __real_mmap(NULL, bytes + 2 * GUARD_BYTES, PROT_NONE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED)
        return base;
    return __real_mmap(base + GUARD_BYTES, bytes, protection, flags | MAP_FIXED, fd, offset);
}

int __wrap_munmap(void *base, size_t bytes)
{
    return __real_munmap((char *)base - GUARD_BYTES, bytes + 2 * GUARD_BYTES);
}

/* A thread that blocks these would end the process without a report, and without the input. */
int __wrap_sigfillset(sigset_t *set)
{
    return __real_sigfillset(set) || sigdelset(set, SIGSEGV) || sigdelset(set, SIGBUS) ||
           sigdelset(set, SIGFPE) || sigdelset(set, SIGILL);
}

/* A check that fails exits, and the fuzzer keeps the input only of a crash. */
void __wrap__exit(UNUSED int status)
{
    abort();
}
// NOLINTEND(bugprone-reserved-identifier,cert-*)

static void *rig_serve(UNUSED void *argument)
{
    lifecycle_run(&rig.config, &rig.source);
    return NULL;
}

static void state_file_remove(int folder, const char *name, UNUSED void *context)
{
    unlinkat(folder, name, 0);
}

static void rig_remove(void)
{
    state_folder_visit(STATE_LASTING, "", state_file_remove, NULL);
    state_folders_clear();
    unlink(rig.daemon.socket);
    rmdir(rig.folder);
}

static void rig_listen(void)
{
    struct sockaddr_in address = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    rig.listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    CHECK(rig.listener >= 0);
    CHECK(!bind(rig.listener, (struct sockaddr *)&address, sizeof address) &&
          !listen(rig.listener, SOMAXCONN) &&
          !getsockname(rig.listener, (struct sockaddr *)&address, &(socklen_t){sizeof address}));
    address_format(rig.address, (struct sockaddr *)&address);
}

const struct daemon *rig_daemon(void)
{
    if (rig.daemon.pid)
        return &rig.daemon;
    CHECK(mkdtemp(rig.folder) && !atexit(rig_remove));
    signal(SIGPIPE, SIG_IGN);
    setenv("IPATH_NO_BACKTRACE", "1", 1);
    rig_listen();
    snprintf(rig.daemon.socket, sizeof rig.daemon.socket, "%s/colld.sock", rig.folder);
    rig.source = (struct config_source){.overrides = {{"socket", rig.daemon.socket},
                                                      {"admin_socket", "none"},
                                                      {"listen", "127.0.0.1:0"},
                                                      {"interfaces", "lo"},
                                                      {"provider", "tcp"},
                                                      {"peer_timeout", "1h"},
                                                      {"log_level", "error"},
                                                      {"memory_limit", "256M"}}};
    while (*rig.source.overrides[rig.source.override_count].name)
        rig.source.override_count++;
    struct error err;
    CHECK_THAT(!config_load(&rig.config, &rig.source, &err), "%s", err.text);
    pthread_t thread;
    CHECK(!thread_start(&thread, "colld", rig_serve, NULL));
    CHECK_EVENTUALLY(daemon_communicators(&rig.daemon) == 0);
    snprintf(rig.daemon.address, sizeof rig.daemon.address, "%.60s", service.nodes.name);
    rig.daemon.pid = getpid();
    return &rig.daemon;
}

void rig_admit_rank(uint64_t id)
{
    rig.self = id;
}

int rig_listener(void)
{
    return rig.listener;
}

const char *rig_address(void)
{
    return rig.address;
}

bool rig_await(struct rpc_client *rpc)
{
    struct error err;
    return !rpc_call(rpc, RPC(RELEASE, release, MESSAGE(Release, release, 0)), RPC_TIMEOUT,
                     COLLD__REPLY__BODY__NOT_SET, NULL, &err);
}

void rig_scribble(const struct shm *shm, struct input *input)
{
    struct rank_block *last = &shm->rank_blocks[shm->members - 1];
    void *const parts[] = {shm->header,    shm->sync_points,     shm->rank_blocks,     shm->heads,
                           shm->envelopes, shm->poison_requests, &shm->header->daemon, last,
                           &last->departed};
    uint32_t *part = parts[input_byte(input) % ARRAY_SIZE(parts)];
    size_t word = input_number(input, input_byte(input) % 8) % (64 * KIB / sizeof *part);
    part[word] = (uint32_t)input_number(input, 0);
}

void rig_finish(int socket, const struct input *input)
{
    send(socket, input->bytes, input->size, MSG_NOSIGNAL | MSG_DONTWAIT);
    shutdown(socket, SHUT_WR);
    char ignored[4096];
    for (ssize_t got; (got = recv(socket, ignored, sizeof ignored, 0));)
        if (got < 0 && errno != EINTR && errno != EAGAIN)
            return;
}
