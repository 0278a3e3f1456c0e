#include "daemon/ras/selector.h"

#include <stdio.h>
#include <string.h>

const char *id_format(char text[ID_TEXT_SIZE], uint64_t id)
{
    snprintf(text, ID_TEXT_SIZE, "%016llx", (unsigned long long)id);
    return text;
}

bool selector_matches(const char *selector, const char *name, const struct labels *labels,
                      uint64_t id)
{
    char text[ID_TEXT_SIZE];
    return !*selector || !strcmp(selector, name) || !strcmp(selector, labels->description) ||
           !strcmp(selector, labels->job) || (id && !strcmp(selector, id_format(text, id)));
}
