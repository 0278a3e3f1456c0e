/*
 * The state that all of the daemon's control plane shares: the control loop, the settings in force,
 * and this daemon's identity. There is one for the process.
 *
 * The control loop is a libuv loop on the main thread. It talks to clients and to other daemons,
 * and never calls a GPU driver or libfabric. The engine and the worker thread reach it by posting
 * to its mailbox. Only the control loop may use what is declared here, unless a comment says
 * otherwise.
 */
#pragma once

#include "base/mailbox.h"
#include "daemon/config/config.h"
#include "daemon/core/listener.h"
#include "proto/limits.h"

struct service {
    uv_loop_t loop;
    struct mailbox mailbox; /* any thread may post to it */
    struct config config;   /* a reload changes it between iterations of the loop */
    uint64_t id;            /* random, and new at each start */
    uint64_t started;
    char node[SHOWN_NAME_SIZE]; /* this node's name; constant, so any thread may read it */
    struct listener clients, admins, nodes;
    bool activated; /* systemd made the Unix sockets */
    bool retired;   /* an upgrade has given them all to a newer process (sibling.h) */
    bool stopping;
};

extern struct service service;

/* Creates the loop and its mailbox, and starts no thread. Sets errno if it fails. */
bool service_init(const struct config *config);

/* Closes the handles that are left, and the loop. The other threads must have ended. */
void service_clear(void);

/* Keeps the loop running while another thread still owes it a message. */
void service_hold(void);
void service_release(void);

/* Never 0. */
uint64_t random_id(void);

extern const struct error out_of_memory;
