/*
 * The syntax of the setting `interfaces`: names, patterns, addresses and subnets, with commas or
 * spaces between them. One that starts with ^ excludes.
 */
#pragma once

#include "base/error.h"
#include "daemon/net/interfaces/interface.h"

struct interface_entry {
    bool excludes;
    char text[256];
};

/* Refuses an entry, or a whole list, that could match no interface on any node. */
coll_status interface_list_check(const char *list, struct error *err);

/* Takes the next entry off the list. Returns false at its end. */
bool interface_list_next(const char **list, struct interface_entry *entry);

/* `device` is libfabric's name for it. */
bool interface_entry_matches(const struct interface_entry *entry, const char *device,
                             const struct interface *interface);

enum interface_choice {
    INTERFACE_EXCLUDED,
    INTERFACE_UNLISTED, /* the list includes only others */
    INTERFACE_ALLOWED,  /* the list only excludes, or is empty */
    INTERFACE_LISTED,
};

enum interface_choice interface_list_choose(const char *list, const char *device,
                                            const struct interface *interface);
