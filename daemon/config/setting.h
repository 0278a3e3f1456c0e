/*
 * The table of settings. Each row gives a setting's name, default and range, and its place in
 * struct config, and so drives both parsing and printing. To add a setting, add a field and a row.
 */
#pragma once

#include "base/quantity.h"
#include "daemon/config/config.h"

/* In a text setting, until config_load() has worked out what it stands for. */
#define AUTOMATIC "auto"

struct setting {
    const char *name;
    size_t offset; /* in struct config */
    const char *fallback;
    bool reloads;
    bool tunes;           /* a tuning file may hold it */
    const char *expected; /* completes "NAME takes ..." */

    /* Special values. Each is a list of synonyms with spaces between them; the first is printed. */
    const char *nothing; /* for the empty text, or for 0; or NULL */
    const char *highest; /* for the value `most`; or NULL */

    /* One of these three says what kind it is. */
    bool (*accepts)(char *text, struct error *why); /* see syntax.h */
    const char *const *choices;                     /* indexed by value, with gaps */
    const struct unit *units;
    uint64_t least, most;
    bool is_list;
    bool takes_percent; /* of the node's memory */
};

static inline size_t setting_size(const struct setting *setting)
{
    if (!setting->accepts)
        return sizeof(uint64_t);
    return setting->is_list ? CONFIG_LIST_SIZE : CONFIG_TEXT_SIZE;
}

/* Ends with a NULL name. */
extern const struct setting settings[];

/* Ignores letter case, and takes - or a space for _. A misspelt name gets a suggestion. */
const struct setting *setting_find(const char *name, struct error *err);

coll_status setting_parse(const struct setting *setting, struct config *config, const char *text,
                          struct error *err);
const char *setting_format(char text[CONFIG_TEXT_SIZE], const struct setting *setting,
                           const struct config *config);
