#include "daemon/net/interfaces/interface_list.h"

#include "base/text.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#define SEPARATORS ", \t"
#define DIGITS "0123456789"
#define WILDCARDS "*?["
#define CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_-.:/]^" DIGITS WILDCARDS

bool interface_list_next(const char **list, struct interface_entry *entry)
{
    const char *at = *list + strspn(*list, SEPARATORS);
    size_t length = strcspn(at, SEPARATORS);
    *list = at + length;
    entry->excludes = *at == '^';
    snprintf(entry->text, sizeof entry->text, "%.*s", (int)length - entry->excludes,
             at + entry->excludes);
    return length > 0;
}

/* An address alone is the subnet that holds nothing else. */
static bool subnet_parse(const char *text, struct interface *subnet)
{
    char address[NET_NAME_BYTES];
    size_t length = strcspn(text, "/");
    snprintf(address, sizeof address, "%.*s", (int)length, text);
    *subnet = (struct interface){0};
    if (!host_parse(address, &subnet->host))
        return false;
    uint64_t bits = subnet->host.family == AF_INET ? 32 : 128;
    if (text[length] && !text_to_number(text + length + 1, bits, &bits))
        return false;
    subnet->mask.family = subnet->host.family;
    for (uint64_t bit = 0; bit < bits; bit++)
        subnet->mask.bytes[bit / 8] |= (uint8_t)(0x80 >> bit % 8);
    return true;
}

bool interface_entry_matches(const struct interface_entry *entry, const char *device,
                             const struct interface *interface)
{
    struct interface subnet;
    if (subnet_parse(entry->text, &subnet))
        return interface_has_neighbour(&subnet, &interface->host);
    char address[NET_NAME_BYTES];
    host_show(&interface->host, address);
    const char *names[] = {device, interface->name, address};
    for (size_t i = 0; i < ARRAY_SIZE(names); i++)
        if (*names[i] && fnmatch(entry->text, names[i], 0) == 0)
            return true;
    return false;
}

enum interface_choice interface_list_choose(const char *list, const char *device,
                                            const struct interface *interface)
{
    enum interface_choice choice = INTERFACE_ALLOWED;
    for (struct interface_entry entry; interface_list_next(&list, &entry);) {
        bool matches = interface_entry_matches(&entry, device, interface);
        if (entry.excludes && matches)
            return INTERFACE_EXCLUDED;
        if (!entry.excludes && choice != INTERFACE_LISTED)
            choice = matches ? INTERFACE_LISTED : INTERFACE_UNLISTED;
    }
    return choice;
}

static const char *entry_flaw(const struct interface_entry *entry)
{
    const char *text = entry->text, *bracket = strrchr(text, '[');
    size_t length = strlen(text);
    struct interface subnet;
    if (subnet_parse(text, &subnet))
        return host_is_wildcard(&subnet.host) && !strchr(text, '/') && !entry->excludes
                   ? "is the wildcard, not the address of an interface"
                   : NULL;
    if (!length)
        return "needs a name right after it";
    if (length + 1 == sizeof entry->text || (length >= NET_NAME_BYTES && !strpbrk(text, WILDCARDS)))
        return "is too long for a name";
    if (strspn(text, CHARACTERS) < length || (!bracket && strchr(text, '^')))
        return "has a character that no name has; put commas between entries, and ^ before one to "
               "exclude";
    if (strchr(text, '/') || (strspn(text, DIGITS ".:") == length && strchr(text, '.')))
        return "is no address or subnet";
    return bracket && !strchr(bracket, ']') ? "lacks its closing ]" : NULL;
}

/* Whether all that the entry matches is excluded, as far as their texts show. */
static bool list_excludes(const char *list, const struct interface_entry *included)
{
    bool is_pattern = strpbrk(included->text, WILDCARDS);
    for (struct interface_entry entry; interface_list_next(&list, &entry);)
        if (entry.excludes && (!strcmp(entry.text, "*") || !strcmp(entry.text, included->text) ||
                               (!is_pattern && fnmatch(entry.text, included->text, 0) == 0)))
            return true;
    return false;
}

coll_status interface_list_check(const char *list, struct error *err)
{
    bool includes = false, leaves_some = false;
    struct interface_entry entry;
    for (const char *rest = list; interface_list_next(&rest, &entry);) {
        char shown[NET_NAME_BYTES];
        const char *flaw = entry_flaw(&entry);
        if (flaw)
            return error_set(err, COLL_ERR_INVALID, "\"%s%s\" %s", entry.excludes ? "^" : "",
                             text_escape(shown, sizeof shown, entry.text), flaw);
        includes |= !entry.excludes;
        leaves_some = leaves_some || (!entry.excludes && !list_excludes(list, &entry));
    }
    if (includes ? !leaves_some : list_excludes(list, &(struct interface_entry){.text = "*"}))
        return error_set(err, COLL_ERR_INVALID, "it excludes every interface that it allows");
    return COLL_OK;
}
