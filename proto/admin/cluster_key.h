/*
 * Reads and creates the cluster key, the secret that a cluster's daemons share. Its file holds it
 * in base64, on one line.
 */
#pragma once

#include "base/error.h"

#define DEFAULT_KEY_FILE "/etc/colld/cluster.key"
#define CLUSTER_KEY_BYTES 32

struct cluster_key {
    bool present;
    uint8_t bytes[CLUSTER_KEY_BYTES]; /* zeros if not */
};

/* Refuses a file that other users can read or change. */
coll_status cluster_key_read(struct cluster_key *key, const char *path, struct error *err);

/* Never replaces a file. */
coll_status cluster_key_create(const char *path, struct error *err);

/* A short hash, by which people can compare two nodes' keys without seeing them. */
#define FINGERPRINT_SIZE 17
const char *cluster_key_fingerprint(char text[FINGERPRINT_SIZE], const struct cluster_key *key);
