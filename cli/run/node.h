/* The daemons that a job uses: the running one, or private ones in a temporary folder. */
#pragma once

#include "base/util.h"
#include <sys/types.h>

#define NODE_PATH_SIZE 108 /* of sockaddr_un.sun_path */

struct node {
    char socket[NODE_PATH_SIZE];
    char address[64]; /* where it listens, if it does */
    pid_t pid;        /* 0 unless a private daemon runs */
    int notify;       /* open until it is ready */
};

/* 0 if a daemon accepts connections at path, else the error number. */
int node_probe(const char *path);

bool node_folder_create(char folder[NODE_PATH_SIZE]);
void node_folder_remove(const char *folder); /* takes "" */

/* A cluster key of the job's own keeps the machine's other users away from its daemons' ports. */
bool node_folder_add_key(const char *folder);

/*
 * Starts a private daemon; a clustered one listens, and needs the key. It is ready once
 * node_read_notification() has closed node->notify.
 */
bool node_start(struct node *node, const char *folder, unsigned index, bool clustered);
void node_read_notification(struct node *node);
