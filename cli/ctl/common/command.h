/* A command of colld-ctl. Each has a file of its own, and a line in main.c. */
#pragma once

#include "base/program.h"
#include "cli/ctl/common/text_table.h"

#define EXIT_NO_DAEMON 3
#define MAX_COMMAND_OPTIONS 8

struct invocation {
    const char *socket; /* or NULL */
    bool json;
    const char *options[MAX_COMMAND_OPTIONS]; /* by the command's order: NULL, its value, or "" */
    char **arguments;                         /* ends with NULL */
};

struct command {
    const char *name;
    const char *synopsis; /* what follows the name */
    const char *summary;
    const char *help; /* more, with its options and examples */
    struct {
        const char *name;
        bool has_value;
    } options[MAX_COMMAND_OPTIONS];
    int least_arguments, most_arguments;
    int (*run)(const struct invocation *invocation); /* returns the exit status */
};

extern const struct command status_command, topology_command, ping_command, keygen_command,
    selftest_command, top_command, metrics_command, trace_command, drain_command, doctor_command,
    history_command, abort_command;

/* Asks the daemon. Returns 0 and the document, or complains and returns the exit status. */
int command_query(const struct invocation *invocation, const char *topic, uint64_t timeout,
                  json_t **document);

/* Prints the daemon's answer, as JSON or through show(). Returns the exit status. */
int command_show(const struct invocation *invocation, const char *topic,
                 void (*show)(const json_t *document));

/* Parses an option's time, such as "2s", if it is given. Complains about a bad one. */
bool command_time(const char *option, const char *text, uint64_t least_ms, uint64_t *milliseconds);

/* doctor.c: command_query() for a topic that takes a number and the command's argument, if any. */
int command_query_selected(const struct invocation *invocation, const char *topic, uint64_t number,
                           json_t **document);

/* status.c */
void status_show_title(const json_t *daemon);
void status_show_peers(const json_t *peers);
void status_add_last_call(struct text_table *table, const json_t *rank);

/* topology_dot.c */
void topology_draw(const json_t *topology);
