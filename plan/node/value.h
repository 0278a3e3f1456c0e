/*
 * This folder's private header: the building blocks of a node's plans, and the algorithms.
 *
 * A *value* is a block of data at some place in memory. Algorithms pass values around, and these
 * functions add the steps that bring them where they are needed, whatever memory they lie in.
 * Scratch is written once per round, so a step's stage follows from its inputs alone, and every
 * receive can be posted at the round's start.
 *
 * A receive holds up only steps that come after all sends added before it. So plans cannot deadlock
 * if every algorithm proceeds in levels, and adds a level's sends before its receives.
 */
#pragma once

#include "plan/node/node.h"

struct value {
    struct ref ref;
    int16_t device;
    uint8_t ready; /* the first stage that may read it */
    bool wide;     /* a partial result that holds float32 in place of a narrower type */
};

/* The members' outputs that a result is meant for. */
struct sinks {
    uint32_t count;
    struct value values[MAX_LOCAL_RANKS];
};

struct node_builder {
    struct plan *plan;
    const struct node_shape *shape;
    const struct collective_traits *traits;
    uint32_t nodes, self, members;
    const uint32_t *ranks; /* [member] */

    struct measure measure; /* of the steps added from now on */
    uint32_t bundle;        /* of the transfers */
    uint8_t last_send_stage, last_stage;
    /* [wide]: of the scratch block that is being handed out in parts, which have one width. */
    struct ref next_parts[2];
};

#define FIRST_STAGE 1

/* These two also make the block the measure. */
struct value value_input(struct node_builder *b, uint32_t member, uint32_t block);
struct value value_output(struct node_builder *b, uint32_t member, uint32_t block);

/* Also makes the part the measure. */
static inline struct value value_part(struct node_builder *b, struct value value, uint32_t part)
{
    b->measure.part = value.ref.part = part;
    return value;
}

/* That block of every member who has an output. */
void sinks_of_all(struct node_builder *b, struct sinks *sinks, uint32_t block);
void sinks_of_one(struct node_builder *b, struct sinks *sinks, uint32_t member, uint32_t block);

/* Room to keep so many values while planning. NULL if memory runs out. */
static inline struct value *values_keep(struct node_builder *b, uint32_t count)
{
    return plan_workspace(b->plan, count * (uint32_t)sizeof(struct value));
}

/* Fresh scratch, as long as the measure. */
struct value value_scratch(struct node_builder *b);
struct value value_scratch_for_partial(struct node_builder *b);

/* Whether transfers may name the value where it lies. */
bool value_is_reached(const struct node_builder *b, struct value value);

/* Host memory for a result: a sink, which is then removed, or else scratch. */
struct value value_host_sink(struct node_builder *b, struct sinks *sinks);

/* The same for what only the network writes, which may be a sink on a GPU too. */
struct value value_network_sink(struct node_builder *b, struct sinks *sinks);

/* The value in host memory, or where the network reaches it: itself, or a copy. */
struct value value_on_host(struct node_builder *b, struct value value);
struct value value_in_reach(struct node_builder *b, struct value value);

/* One of the two is scratch. Returns the copy, once it is written. */
struct value value_copy(struct node_builder *b, struct value from, struct value to);

/* Copies the value to each sink. */
void value_deliver(struct node_builder *b, struct value value, const struct sinks *sinks);

/* Receives a block, and delivers it. */
struct value value_receive_for(struct node_builder *b, struct sinks *sinks, uint32_t node,
                               uint32_t tag);

/* Runs on the device. Returns the first output, once it is written. */
struct value value_reduce(struct node_builder *b, int16_t device, const struct value *inputs,
                          uint32_t input_count, const struct value *outputs, uint32_t output_count,
                          uint8_t flags);

/* The network must be able to reach the value. */
void value_send(struct node_builder *b, struct value value, uint32_t node, uint32_t tag);
struct value value_receive(struct node_builder *b, struct value into, uint32_t node, uint32_t tag);

/* The algorithms, in reduction.c, movement.c and exchange.c. */
void node_reduce(struct node_builder *b); /* reduce and allreduce */
void node_reduce_scatter(struct node_builder *b);
void node_allreduce_summary(struct node_builder *b); /* only for the signature check */
void node_broadcast(struct node_builder *b);
void node_allgather(struct node_builder *b);
void node_exchange(struct node_builder *b);
void node_forward(struct node_builder *b);
