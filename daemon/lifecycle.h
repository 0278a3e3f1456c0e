/*
 * The control loop: it talks to clients and other daemons, and never calls a GPU driver or
 * libfabric. Each daemon plays two parts. As a node it has sessions, their memberships and
 * communicators, and a coordinator connection to each coordinator that they name. As a coordinator
 * it gathers ranks and then relays between the nodes of each conference. A communicator of one node
 * uses its own daemon as coordinator, over a socket pair, so there is one way to form and to fail.
 */
#pragma once

#include "base/mailbox.h"
#include "daemon/config/config.h"
#include "daemon/core/listener.h"
#include "daemon/engine/engine_comm.h"

#include <sysexits.h>

/* Serves until SIGTERM or SIGINT, and reloads from the source on SIGHUP. Returns the exit status.
 */
int service_run(const struct config *config, const struct config_source *source);

struct service {
    uv_loop_t loop;
    struct mailbox mailbox;
    struct config config; /* may change between turns of the loop */
    uint64_t id;          /* random */
    uint64_t started;
    char node[SHOWN_NAME_SIZE];
    struct listener clients, admins, nodes;
    bool stopping;
};

extern struct service service;

/* Stops, and has service_run() return one of these. A process that systemd started just exits. */
enum { SERVICE_RUN_AGAIN = -1, SERVICE_START_AGAIN = EX_TEMPFAIL };
void service_restart(void);

/* Keeps the loop running while another thread still owes it a message. */
void service_hold(void);
void service_release(void);

/* Slow work: run() on the worker thread, then done() on the loop. */
struct work_item {
    struct message message;
    void (*run)(struct work_item *work_item);
    void (*done)(struct work_item *work_item);
};

void work_item_start(struct work_item *work_item, void (*run)(struct work_item *),
                     void (*done)(struct work_item *));

uint64_t random_id(void);

extern const struct error out_of_memory;
