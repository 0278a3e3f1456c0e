/*
 * Prints the tables of docs/network.md for nodes of 8 GPUs and 8 NICs: what the plans of
 * collectives count, and a model of their time. It times nothing.
 */
#include "base/text.h"
#include "tests/plan/cost.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#define RANKS_PER_NODE 8
#define MOST_NODE_COUNTS 16

enum {
    NIC_RATE,
    NVLINK_RATE,
    BLOCK_RATE,
    MESSAGE_COST,
    MOVE_COST,
    HOP_LATENCY,
    MEETING_LATENCY,
    LAUNCH_LATENCY,
    ROUNDS_IN_FLIGHT,
    PARAMETERS
};

/* A rate in GB/s is also in bytes per nanosecond. */
static struct parameter {
    const char *name;
    uint64_t value;
    const char *meaning;
} parameters[PARAMETERS] = {
    [NIC_RATE] = {"nic_rate", 50, "GB/s of a NIC, each way"},
    [NVLINK_RATE] = {"nvlink_rate", 360, "GB/s between a GPU and all others of its node, each way"},
    [BLOCK_RATE] = {"block_rate", 27, "GB/s at which one thread block copies"},
    [MESSAGE_COST] = {"message_cost", 850, "ns of a NIC's progress thread, to send or to receive"},
    [MOVE_COST] = {"move_cost", 100, "ns of a thread block for each copy or reduction"},
    [HOP_LATENCY] = {"hop_latency", 12000, "ns from one kernel's sum to another's"},
    [MEETING_LATENCY] = {"meeting_latency", 1700, "ns for the kernels of a node to meet"},
    [LAUNCH_LATENCY] = {"launch_latency", 8700, "ns to launch a kernel"},
    [ROUNDS_IN_FLIGHT] = {"rounds_in_flight", GPU_ROUNDS_IN_FLIGHT, "each on one thread block"},
};

struct node_counts {
    uint32_t items[MOST_NODE_COUNTS];
    size_t count;
};

static void print_size(uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB"};
    size_t unit = 0;
    for (; (bytes >= 10 * KIB || (bytes && bytes % KIB == 0)) && unit + 1 < ARRAY_SIZE(units);
         unit++)
        bytes = (bytes + KIB / 2) / KIB;
    printf(" %" PRIu64 " %s |", bytes, units[unit]);
}

/* A rank's larger buffer. */
static uint64_t call_bytes(const struct cost_case *call)
{
    struct signature signature = {.collective = call->collective};
    return call->block_bytes * signature_most_blocks(&signature, call->nodes * RANKS_PER_NODE);
}

static void print_call(const struct cost_case *call, uint64_t bytes)
{
    printf("| %s |", collective_traits[call->collective].name);
    print_size(bytes);
    printf(" %u |", call->nodes);
}

/* --- counts --- */

static void print_counts_row(const struct cost_case *call)
{
    struct cost cost = cost_measure(call);
    double bytes = (double)call_bytes(call);
    print_call(call, call->block_bytes);
    printf(" %u | %" PRIu64 " | %u | %.3f | %.3f |", cost_hops(call, true), cost.rounds, cost.links,
           (double)max_u64(cost.sent_bytes, cost.received_bytes) / bytes,
           (double)cost.link_bytes / bytes);
    print_size(cost.mean_transfer);
    print_size(cost.weighted_transfer);
    print_size(cost_node_bytes(call, NODE_HOST_RANK, BUFFER_SCRATCH));
    print_size(cost_node_bytes(call, NODE_DAEMON, BUFFER_SCRATCH));
    putchar('\n');
}

static void print_counts(const struct node_counts *nodes)
{
    static const struct cost_case calls[] = {
        {COLLECTIVE_ALLREDUCE, .block_bytes = KIB},
        {COLLECTIVE_ALLREDUCE, .block_bytes = 1024 * MIB},
        {COLLECTIVE_REDUCE, .block_bytes = 1024 * MIB},
        {COLLECTIVE_BROADCAST, .block_bytes = KIB},
        {COLLECTIVE_BROADCAST, .block_bytes = 1024 * MIB},
        {COLLECTIVE_ALLGATHER, .block_bytes = 8},
        {COLLECTIVE_ALLGATHER, .block_bytes = MIB},
        {COLLECTIVE_REDUCE_SCATTER, .block_bytes = 8},
        {COLLECTIVE_REDUCE_SCATTER, .block_bytes = MIB},
        {COLLECTIVE_GATHER, .block_bytes = MIB},
        {COLLECTIVE_SCATTER, .block_bytes = MIB},
        {COLLECTIVE_ALLTOALL, .block_bytes = 8},
        {COLLECTIVE_ALLTOALL, .block_bytes = MIB},
        {COLLECTIVE_ALLGATHERV, .block_bytes = MIB},
        {COLLECTIVE_REDUCE_SCATTERV, .block_bytes = MIB},
        {COLLECTIVE_ALLTOALLV, .block_bytes = MIB},
    };
    puts("Counts. NIC and GPU link are the busiest one's bytes over a rank's larger buffer.\n\n"
         "| Collective | Block | Nodes | Hops | Rounds | Links | NIC | GPU link | Mean transfer "
         "| Weighted | Host ranks' scratch | Daemon's scratch |\n"
         "|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|--:|--:|");
    for (size_t i = 0; i < ARRAY_SIZE(calls) * nodes->count; i++) {
        const struct cost_case *call = &calls[i / nodes->count];
        print_counts_row(&(struct cost_case){call->collective, nodes->items[i % nodes->count],
                                             RANKS_PER_NODE, call->block_bytes, NULL});
    }
}

static void print_gpu_memory(const struct node_counts *nodes)
{
    puts("\nWhat GPU ranks reserve for collectives.\n\n"
         "| Nodes | Scratch of a node | Inbox of a GPU |\n|--:|--:|--:|");
    for (size_t i = 0; i < nodes->count; i++) {
        struct cost_case call = {COLLECTIVE_ALLREDUCE, nodes->items[i], RANKS_PER_NODE, MIB, NULL};
        printf("| %u |", call.nodes);
        print_size(cost_node_bytes(&call, NODE_GPU_RANK, BUFFER_SCRATCH));
        print_size(cost_node_bytes(&call, NODE_GPU_RANK, BUFFER_INBOX) / RANKS_PER_NODE);
        putchar('\n');
    }
}

/* --- the model --- */

struct estimate {
    double nanoseconds;
    const char *limit;
};

static double at_rate(uint64_t bytes, int rate)
{
    return (double)bytes / (double)parameters[rate].value;
}

static double at_cost(uint64_t count, int cost)
{
    return (double)count * (double)parameters[cost].value;
}

/*
 * A round by itself takes the sum of its parts. The later rounds overlap, and follow at the pace of
 * whatever is busiest: a NIC, its thread, NVLink, or the thread blocks that each carry a round.
 */
static struct estimate model_time(const struct cost_case *call)
{
    struct cost cost = cost_measure(call);
    double rounds = (double)cost.rounds;
    double nic = at_rate(max_u64(cost.sent_bytes, cost.received_bytes), NIC_RATE);
    double thread = at_cost(cost.messages, MESSAGE_COST);
    double work = (fmax(nic, thread) + at_rate(cost.moved_bytes, BLOCK_RATE) +
                   at_cost(cost.moves, MOVE_COST) + at_cost(cost.meetings, MEETING_LATENCY)) /
                  rounds;
    double first = work + at_cost(cost_hops(call, true), HOP_LATENCY);
    double later = work + at_cost(cost_hops(call, false), HOP_LATENCY);
    uint64_t laps = divide_up(cost.rounds, parameters[ROUNDS_IN_FLIGHT].value);
    struct estimate rest = {(double)(laps - 1) * later, "blocks"};
    const struct estimate others[] = {
        {nic, "NIC"}, {thread, "messages"}, {at_rate(cost.port_bytes, NVLINK_RATE), "NVLink"}};
    for (size_t i = 0; i < ARRAY_SIZE(others); i++)
        if (others[i].nanoseconds * (rounds - 1) / rounds > rest.nanoseconds)
            rest =
                (struct estimate){others[i].nanoseconds * (rounds - 1) / rounds, others[i].limit};
    return (struct estimate){at_cost(1, LAUNCH_LATENCY) + first + rest.nanoseconds,
                             rest.nanoseconds < first ? "one round" : rest.limit};
}

/* The bus rate is that of nccl-tests. A send has a NIC to itself, whatever the other ranks do. */
static void print_model_row(enum collective collective, uint32_t nodes, uint64_t bytes)
{
    struct cost_case call = {collective, nodes, RANKS_PER_NODE, 1, NULL};
    call.block_bytes = power_of_two_floor(max_u64(bytes / call_bytes(&call), sizeof(float)));
    bytes = call_bytes(&call);
    print_call(&call, bytes);
    double bus = 1 - 1.0 / (nodes * RANKS_PER_NODE);
    if (collective == COLLECTIVE_ALLREDUCE)
        bus *= 2;
    else if (collective == COLLECTIVE_BROADCAST || collective == COLLECTIVE_TRANSFER)
        bus = 1;
    if (collective == COLLECTIVE_TRANSFER)
        call = (struct cost_case){collective, 2, 1, bytes, NULL};
    struct estimate time = model_time(&call);
    printf(" %.0f | %.1f | %s |\n", time.nanoseconds / 1000, bus * (double)bytes / time.nanoseconds,
           time.limit);
}

static void print_model(const struct node_counts *nodes)
{
    static const enum collective collectives[] = {COLLECTIVE_ALLREDUCE,      COLLECTIVE_ALLGATHER,
                                                  COLLECTIVE_REDUCE_SCATTER, COLLECTIVE_BROADCAST,
                                                  COLLECTIVE_ALLTOALL,       COLLECTIVE_TRANSFER};
    static const uint64_t sizes[] = {64 * KIB, 16 * MIB, 1024 * MIB};
    puts("\nA MODEL, not a measurement: the plans' counts, priced with these parameters.\n");
    for (const struct parameter *p = parameters; p < parameters + PARAMETERS; p++)
        printf("    %s=%" PRIu64 " (%s)\n", p->name, p->value, p->meaning);
    puts("\n| Collective | Buffer | Nodes | Modelled µs | Modelled bus GB/s | Limited by |\n"
         "|---|--:|--:|--:|--:|---|");
    for (size_t i = 0; i < ARRAY_SIZE(collectives) * ARRAY_SIZE(sizes); i++)
        for (size_t j = 0; j < nodes->count; j++)
            print_model_row(collectives[i / ARRAY_SIZE(sizes)], nodes->items[j],
                            sizes[i % ARRAY_SIZE(sizes)]);
}

static bool argument_take(char *argument, struct node_counts *nodes)
{
    const char *name = strsep(&argument, "=");
    for (struct parameter *p = parameters; argument && p < parameters + PARAMETERS; p++)
        if (!strcmp(name, p->name))
            return text_to_number(argument, UINT32_MAX, &p->value) && p->value;
    uint64_t count = 0;
    if (argument || !text_to_number(name, MAX_RANKS / RANKS_PER_NODE, &count) || count < 2 ||
        nodes->count == MOST_NODE_COUNTS)
        return false;
    nodes->items[nodes->count++] = (uint32_t)count;
    return true;
}

static int print_usage(const char *program)
{
    fprintf(stderr,
            "usage: %s [NAME=VALUE...] [NODES...]\n"
            "Give up to %d numbers of nodes, each from 2 to %d. Values are whole numbers from 1:\n",
            program, MOST_NODE_COUNTS, MAX_RANKS / RANKS_PER_NODE);
    for (const struct parameter *p = parameters; p < parameters + PARAMETERS; p++)
        fprintf(stderr, "  %-17s %s\n", p->name, p->meaning);
    return 2;
}

int main(int argc, char **argv)
{
    struct node_counts nodes = {0};
    for (int i = 1; i < argc; i++)
        if (!argument_take(argv[i], &nodes))
            return print_usage(argv[0]);
    if (!nodes.count)
        nodes = (struct node_counts){{2, 8, 100, 1024}, 4};
    print_counts(&nodes);
    print_gpu_memory(&nodes);
    print_model(&nodes);
    return 0;
}
