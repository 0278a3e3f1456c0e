/*
 * The daemons that a job uses: the one that runs on this machine, or private ones, each of which
 * stands for a node. Private daemons keep their sockets and key in a temporary folder. The front
 * process creates and removes the folder, and the supervisor owns the daemons.
 */
#pragma once

#include "base/util.h"
#include "cli/run/options.h"
#include "proto/admin/admin.h"
#include <sys/types.h>

struct node {
    char socket[SOCKET_PATH_SIZE];
    char address[64]; /* where it listens, if it does */
    pid_t pid;        /* 0 unless a private daemon runs */
    int notify;       /* its sd_notify socket, open until it is ready */
};

/* 0 if a daemon accepts connections at path, else the error number. */
int node_probe(const char *path);

bool node_folder_create(char folder[SOCKET_PATH_SIZE]);
void node_folder_remove(const char *folder); /* takes "" */

/* A cluster key of the job's own keeps the machine's other users away from its daemons' ports. */
bool node_folder_add_key(const char *folder);

/*
 * Starts a private daemon; one of several listens, and needs the key. It is ready once
 * node_read_notification() has closed node->notify.
 */
bool node_start(struct node *node, const char *folder, unsigned index,
                const struct run_options *options);
void node_read_notification(struct node *node);
