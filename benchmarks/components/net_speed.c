/*
 * Measures the network layer alone: two nets in this process, on loopback, and a thread for each
 * rank, which exchanges chunks with its partner through its net queue.
 *
 *     net-speed [--acks] sealed|trusted|ceiling [RANKS-A-NODE [RAILS]]
 *
 * FI_PROVIDER chooses the provider, but `ceiling` uses one that moves no bulk data (null_fabric.h).
 * --acks finds what acknowledgements cost, by taking turns with and without (unacknowledged.h).
 */
#include "base/backoff.h"
#include "base/text.h"
#include "benchmarks/components/null_fabric.h"
#include "benchmarks/components/unacknowledged.h"
#include "daemon/net/net.h"

#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

#define MOST_MEMBERS 8
#define IN_FLIGHT 16
#define LARGEST_CHUNK (512 * KIB)
#define COUNTER_OFFSET (2 * LARGEST_CHUNK * IN_FLIGHT)
#define POOL_BYTES (COUNTER_OFFSET + 4 * KIB)
#define USAGE "usage: net-speed [--acks] sealed|trusted|ceiling [RANKS-A-NODE [RAILS]]"
#define TIME_PER_TRIAL (500 * MILLISECOND)
#define TURNS 41
#define LINKING_MICROSECONDS 200000
#define TIMEOUT_SECONDS 120

static const struct trial {
    uint32_t bytes, in_flight;
} trials[] = {{8, 1},
              {16 * KIB, 1},
              {64 * KIB, 1},
              {64 * KIB, IN_FLIGHT},
              {256 * KIB, IN_FLIGHT},
              {LARGEST_CHUNK, IN_FLIGHT}};

static struct rank {
    struct net_queue queue;
    struct net_member *member;
    pthread_t thread;
    uint8_t *pool;
    uint32_t posted, rounds;
    int doorbell;
} ranks[2 * MOST_MEMBERS];

static uint32_t members = 1, node_of[2 * MOST_MEMBERS], member_of[2 * MOST_MEMBERS];
static struct net *nets[2];
static pthread_barrier_t barrier;
static bool weighs_acks;

_Noreturn static void give_up(const char *why)
{
    fprintf(stderr, "%s\n", why);
    exit(1);
}

static void rank_post(struct rank *rank, uint32_t bytes, uint32_t flags)
{
    uint32_t slot = 2 * (rank->rounds % IN_FLIGHT) + (flags & NET_RECEIVE);
    struct net_command *entry = &rank->queue.commands[rank->posted % NET_QUEUE_COMMANDS];
    *entry =
        (struct net_command){.round = rank->rounds,
                             .offset = (uint32_t)(slot * LARGEST_CHUNK),
                             .bytes = bytes,
                             .counter = (uint32_t)COUNTER_OFFSET + slot / 2 * 64,
                             .peer = (uint16_t)((rank->member->rank + members) % (2 * members)),
                             .flags = flags};
    __atomic_store_n(&entry->number, ++rank->posted, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&rank->queue.asleep, __ATOMIC_SEQ_CST))
        eventfd_write(rank->doorbell, 1);
}

static void rank_await(const struct rank *rank, uint32_t round)
{
    _Atomic uint32_t *counter = (void *)(rank->pool + COUNTER_OFFSET + round % IN_FLIGHT * 64UL);
    for (struct backoff backoff = {0}; *counter < 2 * (round / IN_FLIGHT + 1);)
        if (!backoff_pause(&backoff))
            sched_yield();
}

static void rank_exchange(struct rank *rank, const struct trial *trial, uint32_t chunks)
{
    uint32_t flags = trial->in_flight == 1 ? NET_MAY_BE_EAGER : 0, awaited = rank->rounds;
    for (uint32_t end = rank->rounds + chunks; awaited < end; rank_await(rank, awaited++)) {
        for (; rank->rounds < min_u64(awaited + trial->in_flight, end); rank->rounds++) {
            rank_post(rank, trial->bytes, flags | NET_RECEIVE);
            rank_post(rank, trial->bytes, flags);
        }
    }
}

/* Returns the time that all ranks took, as the first saw it. */
static uint64_t rank_time(struct rank *rank, const struct trial *trial, uint32_t chunks)
{
    static uint64_t took;
    pthread_barrier_wait(&barrier);
    uint64_t start = clock_now();
    rank_exchange(rank, trial, chunks);
    pthread_barrier_wait(&barrier);
    if (rank == ranks)
        took = clock_now() - start;
    pthread_barrier_wait(&barrier);
    return took;
}

static int cost_compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void rank_weigh_acks(struct rank *rank, const struct trial *trial, uint32_t chunks)
{
    double costs[TURNS], took[2];
    for (int turn = 0; turn < TURNS; turn++) {
        for (int half = 0; half < 2; half++) {
            unacknowledged = (turn + half) % 2;
            took[(turn + half) % 2] = (double)rank_time(rank, trial, chunks);
        }
        costs[turn] = 100 * (took[false] / took[true] - 1);
    }
    qsort(costs, TURNS, sizeof(*costs), cost_compare);
    if (rank == ranks)
        printf("%7u B, %2u in flight: acknowledgements add %5.1f%% (quartiles %.1f and %.1f)\n",
               trial->bytes, trial->in_flight, costs[TURNS / 2], costs[TURNS / 4],
               costs[3 * TURNS / 4]);
}

static void *rank_run(void *argument)
{
    struct rank *rank = argument;
    for (const struct trial *trial = trials; trial < trials + ARRAY_SIZE(trials); trial++) {
        uint32_t chunks = IN_FLIGHT;
        uint64_t took = 0;
        while ((took = rank_time(rank, trial, chunks)) <
               TIME_PER_TRIAL / (weighs_acks ? 2 * TURNS : 2))
            chunks *= 2;
        double each = (double)took / chunks;
        if (weighs_acks)
            rank_weigh_acks(rank, trial, chunks);
        else if (rank == ranks)
            printf("%7u B, %2u in flight: %8.2f us a chunk, %7.2f GB/s each way\n", trial->bytes,
                   trial->in_flight, each / MICROSECOND, members * (double)trial->bytes / each);
    }
    return NULL;
}

static void on_counted(UNUSED void *context, UNUSED uint32_t member)
{
    atomic_thread_fence(memory_order_seq_cst); /* as the daemon's does */
}

static void on_failed(UNUSED void *context, const struct net_fault *fault)
{
    give_up(fault->err.text);
}

static void on_closed(UNUSED void *context)
{
}

static void rank_init(uint32_t number, struct net_member *member, int doorbell)
{
    struct rank *rank = &ranks[number];
    struct net_pool *pool = NULL;
    struct error err = {.text = "out of memory"};
    rank->member = member;
    rank->doorbell = doorbell;
    rank->pool = mmap(NULL, POOL_BYTES, PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    struct net_buffer buffer = {.data = rank->pool, .bytes = POOL_BYTES};
    if (rank->pool == MAP_FAILED || net_pool_create(nets[node_of[number]], &buffer, &pool, &err))
        give_up(err.text);
    *member = (struct net_member){.rank = number, .queues = {&rank->queue}, .pools = {pool}};
}

static void node_join(uint32_t node)
{
    static const struct net_listener listener = {on_failed, on_closed, on_counted, NULL};
    static struct net_member all[2][MOST_MEMBERS];
    struct net_address addresses[] = {*net_address(nets[0]), *net_address(nets[1])};
    struct net_comm_options options = {.id = 1,
                                       .addresses = addresses,
                                       .node_count = 2,
                                       .self = node,
                                       .size = 2 * members,
                                       .node_of = node_of,
                                       .member_of = member_of,
                                       .members = all[node],
                                       .member_count = members,
                                       .doorbell = eventfd(0, EFD_NONBLOCK),
                                       .listener = &listener};
    struct error err;
    for (uint32_t member = 0; member < members; member++)
        rank_init(node * members + member, &all[node][member], options.doorbell);
    if (net_comm_open(nets[node], &options, &(struct net_comm *){0}, &err))
        give_up(err.text);
}

static uint32_t argument_number(const char *text, uint32_t most)
{
    uint64_t number = 0;
    if (!text_to_number(text, most, &number) || !number)
        give_up(USAGE);
    return (uint32_t)number;
}

static struct net_options options_parse(int argc, char **argv)
{
    if (argc < 2 || argc > 4 || !text_is_among(argv[1], "sealed trusted ceiling"))
        give_up(USAGE);
    members = argc > 2 ? argument_number(argv[2], MOST_MEMBERS) : 1;
    uint32_t rails = argc > 3 ? argument_number(argv[3], NET_MAX_RAILS) : 0;
    if (strcmp(argv[1], "ceiling") != 0)
        return (struct net_options){.interfaces = "lo",
                                    .trusted_interfaces = strcmp(argv[1], "sealed") ? "lo" : NULL,
                                    .tcp_streams = rails};
    null_fabric_install(rails ? rails : members);
    return (struct net_options){.provider = "null", .trusted_interfaces = "*"};
}

int main(int argc, char **argv)
{
    struct error err;
    setenv("IPATH_NO_BACKTRACE", "1", 1);
    weighs_acks = argc > 1 && !strcmp(argv[1], "--acks");
    struct net_options options = options_parse(argc - weighs_acks, argv + weighs_acks);
    setlinebuf(stdout);
    alarm(TIMEOUT_SECONDS);
    for (uint32_t rank = 0; rank < 2 * members; rank++) {
        node_of[rank] = rank / members;
        member_of[rank] = rank % members;
    }
    for (uint32_t node = 0; node < 2; node++)
        if (net_create(&options, &nets[node], &err))
            give_up(err.text);
    const struct net_info *info = net_info(nets[0]);
    printf("libfabric %u.%u, %s; ranks a node: %u; rails: %u\n", info->fabric_major,
           info->fabric_minor, info->provider, members, info->rail_count);
    node_join(0);
    node_join(1);
    usleep(LINKING_MICROSECONDS); /* so that only one side calls */
    pthread_barrier_init(&barrier, NULL, 2 * members);
    for (uint32_t rank = 0; rank < 2 * members; rank++)
        if (thread_start(&ranks[rank].thread, "rank", rank_run, &ranks[rank]))
            give_up("cannot start a thread");
    for (uint32_t rank = 0; rank < 2 * members; rank++)
        while (pthread_clockjoin_np(ranks[rank].thread, NULL, CLOCK_MONOTONIC,
                                    (struct timespec[]){timespec_from(clock_now() + SECOND)}))
            (void)(net_poll(nets[0]) | net_poll(nets[1]));
    net_close(nets[0]);
    net_close(nets[1]);
    return 0;
}
