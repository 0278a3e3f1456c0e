#include "daemon/config/setting.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

/* Levenshtein's, with one row. Both are shorter than CONFIG_NAME_SIZE. */
static uint64_t edit_distance(const char *from, const char *to)
{
    uint64_t row[CONFIG_NAME_SIZE] = {0};
    size_t length = strlen(to);
    for (size_t j = 0; j <= length; j++)
        row[j] = j;
    for (; *from; from++) {
        uint64_t diagonal = row[0]++;
        for (size_t j = 1; j <= length; j++) {
            uint64_t replaced = diagonal + (*from != to[j - 1]);
            diagonal = row[j];
            row[j] = min_u64(replaced, min_u64(row[j], row[j - 1]) + 1);
        }
    }
    return row[length];
}

const struct setting *setting_find(const char *name, struct fault *fault)
{
    char plain[CONFIG_NAME_SIZE] = "";
    for (size_t i = 0; name[i] && i < sizeof plain - 1; i++)
        plain[i] = (char)(strchr("- ", name[i]) ? '_' : tolower((unsigned char)name[i]));
    const struct setting *nearest = settings;
    uint64_t least = UINT64_MAX;
    for (const struct setting *setting = settings; setting->name; setting++) {
        if (!strcmp(plain, setting->name))
            return setting;
        bool part = strstr(setting->name, plain) || strstr(plain, setting->name);
        uint64_t distance = edit_distance(plain, setting->name) + (part ? 0 : CONFIG_NAME_SIZE);
        if (distance < least) {
            least = distance;
            nearest = setting;
        }
    }
    fault_format(fault, COLL_ERR_INVALID, "unknown setting \"%.*s\"; the nearest is \"%s\"",
                 CONFIG_NAME_SIZE, name, nearest->name);
    return NULL;
}

static bool number_parse(const struct setting *setting, const char *text, uint64_t *value)
{
    *value = setting->most;
    if (setting->highest && !strcasecmp(text, setting->highest))
        return true;
    if (setting->units)
        return quantity_parse(setting->units, text, value) && *value >= setting->least &&
               *value <= setting->most;
    for (*value = setting->least; *value <= setting->most; ++*value)
        if (!strcasecmp(text, setting->choices[*value]))
            return true;
    return false;
}

coll_status setting_parse(const struct setting *setting, struct config *config, const char *text,
                          struct fault *fault)
{
    void *field = (char *)config + setting->offset;
    bool nothing = setting->nothing && !strcasecmp(text, setting->nothing);
    if (!strcmp(setting->fallback, AUTOMATIC) && !strcasecmp(text, AUTOMATIC))
        text = AUTOMATIC;
    uint64_t value = 0;
    if (!setting->accepts && (nothing || number_parse(setting, text, &value)))
        memcpy(field, &value, sizeof value);
    else if (setting->accepts && *text && strlen(text) < CONFIG_TEXT_SIZE &&
             (nothing || setting->accepts(text)))
        snprintf(field, CONFIG_TEXT_SIZE, "%s", nothing ? "" : text);
    else
        return fault_set(fault, COLL_ERR_INVALID, "%s takes %s, not \"%s\"", setting->name,
                         setting->expected, text);
    return COLL_OK;
}

const char *setting_format(char text[CONFIG_TEXT_SIZE], const struct setting *setting,
                           const struct config *config)
{
    const char *field = (const char *)config + setting->offset;
    if (setting->accepts)
        return *field ? field : setting->nothing;
    uint64_t value;
    memcpy(&value, field, sizeof value);
    if (setting->choices)
        return setting->choices[value];
    if (setting->highest && value == setting->most)
        return setting->highest;
    return value ? quantity_format(text, setting->units, value) : setting->nothing;
}
