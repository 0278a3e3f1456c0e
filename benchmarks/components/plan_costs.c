/* Prints the table of docs/network.md, for the numbers of nodes in its arguments or a usual few. */
#include "base/text.h"
#include "proto/limits.h"
#include "tests/plan/cost.h"

#include <inttypes.h>
#include <stdio.h>

#define RANKS_PER_NODE 8

static const struct {
    enum collective collective;
    uint64_t block_bytes;
} calls[] = {
    {COLLECTIVE_ALLREDUCE, KIB},    {COLLECTIVE_ALLREDUCE, 1024 * MIB},
    {COLLECTIVE_REDUCE, KIB},       {COLLECTIVE_REDUCE, 1024 * MIB},
    {COLLECTIVE_BROADCAST, KIB},    {COLLECTIVE_BROADCAST, 1024 * MIB},
    {COLLECTIVE_ALLGATHER, 8},      {COLLECTIVE_ALLGATHER, MIB},
    {COLLECTIVE_REDUCE_SCATTER, 8}, {COLLECTIVE_REDUCE_SCATTER, MIB},
    {COLLECTIVE_GATHER, 8},         {COLLECTIVE_ALLTOALL, 8},
    {COLLECTIVE_ALLTOALL, 2 * KIB},
};

static void print_size(uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB"};
    size_t unit = 0;
    for (; bytes >= KIB && unit + 1 < ARRAY_SIZE(units); bytes /= KIB)
        unit++;
    printf(" %" PRIu64 " %s |", bytes, units[unit]);
}

static void print_row(const struct cost_case *call)
{
    struct cost cost = cost_measure(call);
    struct signature signature = {.collective = call->collective};
    double buffer = (double)call->block_bytes *
                    signature_most_blocks(&signature, call->nodes * call->ranks_per_node);
    printf("| %s |", collective_traits[call->collective].name);
    print_size(call->block_bytes);
    printf(" %u | %u | %" PRIu64 " | %u | %" PRIu64 " | %.2f | %.2f |\n", call->nodes, cost.steps,
           cost.rounds, cost.links, cost.messages, (double)cost.sent_bytes / buffer,
           (double)cost.received_bytes / buffer);
}

int main(int argc, char **argv)
{
    static const char *const usual[] = {"2", "8", "100", "1024", NULL};
    const char *const *counts = argc > 1 ? (const char *const *)argv + 1 : usual;
    uint64_t nodes = 0;
    for (const char *const *count = counts; *count; count++) {
        if (!text_to_number(*count, MAX_RANKS / RANKS_PER_NODE, &nodes) || nodes == 0) {
            fprintf(stderr, "usage: %s [NODES...], each from 1 to %d\n", argv[0],
                    MAX_RANKS / RANKS_PER_NODE);
            return 2;
        }
    }
    puts("| Collective | Block | Nodes | Steps | Rounds | Links | Messages | Sent | Received |\n"
         "|---|--:|--:|--:|--:|--:|--:|--:|--:|");
    for (size_t i = 0; i < ARRAY_SIZE(calls); i++)
        for (const char *const *count = counts; *count && text_to_number(*count, MAX_RANKS, &nodes);
             count++)
            print_row(&(struct cost_case){calls[i].collective, (uint32_t)nodes, RANKS_PER_NODE,
                                          calls[i].block_bytes, NULL});
    return 0;
}
