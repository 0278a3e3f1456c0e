/* A few nets in one process, and transfers that check themselves. */
#pragma once

#include "daemon/net/state.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define NODES 3
#define LARGE (256 * KIB)
#define ENORMOUS                                                                                   \
    (24 * MIB) /* more than sockets buffer, so it stays under way while nobody reads               \
                */

/* The same bits are a send's data and a receive's expectation, given equal label and length. */
struct parcel {
    struct net_transfer transfer;
    bool is_send;
    unsigned done_count;
    bool delivered;
};

/* One node's end of a channel. */
struct end {
    struct net_channel *channel;
    unsigned lost_count;
    uint32_t lost_node;
    char why[LINK_WHY_BYTES];
};

/* A NULL net is not polled. */
extern struct net *nets[NODES];
extern struct net_card cards[NODES];

/* Opens all nets; closes them, and checks that no descriptor leaked and each done() ran once. */
int harness_setup(void **state);
int harness_teardown(void **state);
#define net_test(function)                                                                         \
    cmocka_unit_test_setup_teardown(function, harness_setup, harness_teardown)

struct sockaddr_storage address_of(const char *host);
void node_open(uint32_t node, const char *host);
size_t descriptor_count(void);

struct end *end_open(uint64_t id, uint32_t node_count, uint32_t self);
void end_close(struct end *end);

struct parcel *parcel_new(uint32_t node, uint64_t label, size_t bytes, bool eager, bool is_send);
struct parcel *send_to(struct end *end, uint32_t node, uint64_t label, size_t bytes);
struct parcel *receive_from(struct end *end, uint32_t node, uint64_t label, size_t bytes);
bool parcel_is_intact(const struct parcel *parcel);
bool parcel_is_untouched(const struct parcel *parcel);

/* Polls every net once, and fails the test if that has gone on for too long. */
bool harness_poll(void);
#define poll_until(condition)                                                                      \
    while (!(condition))                                                                           \
    harness_poll()

/* Polls until no net has had anything to do for many rounds. */
void settle(void);
void expect_delivered(struct parcel *parcel);
void expect_undelivered(struct parcel *parcel);
void expect_lost(struct end *end, uint32_t node, const char *why);

/* Passes small and large data both ways between nodes 0 and 1. */
void expect_working(struct end *zero, struct end *one);
