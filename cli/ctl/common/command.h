/*
 * What a command of colld-ctl is, and how it queries the daemon. A command has a file of its own,
 * and an entry in the table in cli/ctl/main.c. Most send one query, whose topic is a line of text,
 * and print the JSON document that the daemon returns.
 */
#pragma once

#include "base/program.h"
#include "cli/ctl/common/text_table.h"

#define EXIT_NO_DAEMON 3
#define MAX_COMMAND_OPTIONS 8

struct invocation {
    const char *socket; /* or NULL */
    bool json;
    const char *options[MAX_COMMAND_OPTIONS]; /* as in command.options; NULL if not given */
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

/*
 * Queries the daemon, in all of its processes where that matters (merge.h). Returns 0 and the
 * document, or complains and returns the exit status.
 */
int command_query(const struct invocation *invocation, const char *topic, uint64_t timeout,
                  json_t **document);

/* Whether a query has had to leave out a retired process that did not answer. */
bool command_missed_a_process(void);

/* Prints the daemon's reply, as JSON or through show(). Returns the exit status. */
int command_show(const struct invocation *invocation, const char *topic,
                 void (*show)(const json_t *document));

/* Parses an option's time, such as "2s", if it is given. Complains about a bad one. */
bool command_time(const char *option, const char *text, uint64_t least_ms, uint64_t *milliseconds);

/* command_query() for a topic that takes a number, and the NAME|ID argument if one was given. */
int command_query_selected(const struct invocation *invocation, const char *topic, uint64_t number,
                           json_t **document);

/* Whether such a query has found no communicator and no join. */
bool answer_is_empty(const json_t *answer);

/* Complains if it has found none of the name that was given. Returns the exit status. */
int command_check_selector(const struct invocation *invocation, const json_t *answer);
