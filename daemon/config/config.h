/*
 * The daemon's settings. Each takes its default, then its value from the file, and then its value
 * from the command line. A config is a plain value that its caller owns. The table of settings is
 * in setting.c.
 */
#pragma once

#include "daemon/config/problems.h"
#include "plan/tuning.h"
#include "proto/admin/cluster_key.h"

#include <stdio.h>

#define DEFAULT_CONFIG_FILE "/etc/colld/colld.conf"
#define DEFAULT_TUNING_FILE "/etc/colld/tuning.conf"
#define CONFIG_NAME_SIZE 64
#define CONFIG_TEXT_SIZE 256
#define CONFIG_LIST_SIZE 32768
#define MAX_OVERRIDES 64

enum gpu_transfers { GPU_TRANSFERS_STAGED, GPU_TRANSFERS_DIRECT, GPU_TRANSFERS_AUTO };

/* Empty text means that there is none, or that the daemon chooses. */
struct config {
    char socket[CONFIG_TEXT_SIZE];
    char admin_socket[CONFIG_TEXT_SIZE];
    char node_name[CONFIG_TEXT_SIZE];
    uint64_t log_level;    /* a syslog priority */
    uint64_t memory_limit; /* bytes; 0 for none */
    char metrics_listen[CONFIG_TEXT_SIZE];
    uint64_t metrics_labels; /* 1 for names */
    uint64_t user_connections, user_communicators, user_regions;
    uint64_t user_host_memory, user_gpu_memory; /* bytes; the first is 0 for the node's memory */
    uint64_t exit_when_idle;                    /* ms, or 0 */
    uint64_t gpu_idle_timeout;                  /* ms */

    char key_file[CONFIG_TEXT_SIZE];
    char listen[CONFIG_TEXT_SIZE];
    char advertise[CONFIG_TEXT_SIZE];
    char peer_ports[CONFIG_TEXT_SIZE];
    uint64_t connect_timeout, peer_timeout; /* ms */
    char interfaces[CONFIG_LIST_SIZE];      /* see interface_list.h */
    char trusted_interfaces[CONFIG_LIST_SIZE];
    uint64_t tcp_streams; /* 0 for auto */
    char provider[CONFIG_TEXT_SIZE];
    uint64_t gpu_transfers; /* an enum gpu_transfers */
    char tuning_file[CONFIG_TEXT_SIZE];
    struct tuning tuning;

    struct cluster_key key; /* what key_file holds */
};

/* Where the settings come from. */
struct config_source {
    const char *file; /* or NULL */
    bool system;      /* the default file and key count, if they exist */
    struct {
        char name[CONFIG_NAME_SIZE];
        const char *value;
    } overrides[MAX_OVERRIDES];
    size_t override_count;
    problem_reporter *report; /* gets every error and warning; or NULL */
};

/* `err` gets the first error. A setting with an error keeps its earlier value. */
coll_status config_load(struct config *config, const struct config_source *source,
                        struct error *err);

/* Takes over what can change while the daemon runs, and names the other changes in `ignored`. */
void config_update(struct config *config, const struct config *fresh, char *ignored, size_t size);

/* In the file's own format. */
void config_print(const struct config *config, FILE *stream);
