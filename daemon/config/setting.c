#include "daemon/config/setting.h"

#include "base/text.h"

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

const struct setting *setting_find(const char *name, struct error *err)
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
    error_format(err, COLL_ERR_INVALID, "unknown setting \"%.*s\"; ", CONFIG_NAME_SIZE, name);
    if (*plain && least <= CONFIG_NAME_SIZE + strlen(plain) / 2)
        text_append(err->text, sizeof err->text, "the nearest is \"%s\"", nearest->name);
    else
        text_append(err->text, sizeof err->text, "`man colld.conf` lists them");
    return NULL;
}

static bool percent_parse(const char *text, uint64_t *bytes)
{
    static const struct unit hundredths[] = {{"%", 100}, {0}};
    uint64_t share, memory = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    if (!quantity_parse(hundredths, text, &share) || share > 100 * 100)
        return false;
    *bytes = memory * share / (100 * 100) / MIB * MIB;
    return true;
}

static bool number_parse(const struct setting *setting, const char *text, uint64_t *value)
{
    *value = setting->most;
    if (text_is_among(text, setting->highest))
        return true;
    if (setting->units)
        return (quantity_parse(setting->units, text, value) ||
                (setting->takes_percent && percent_parse(text, value))) &&
               *value >= setting->least && *value <= setting->most;
    for (*value = setting->least; *value <= setting->most; ++*value)
        if (text_is_among(text, setting->choices[*value]))
            return true;
    return false;
}

static bool number_set(const struct setting *setting, void *field, const char *text,
                       struct error *why)
{
    uint64_t value = 0;
    if (text_is_among(text, setting->nothing) || number_parse(setting, text, &value)) {
        memcpy(field, &value, sizeof value);
        return true;
    }
    const char *after = text + strspn(text, "0123456789");
    if (after > text && *after && strchr(",' _", *after) && isdigit((unsigned char)after[1]))
        error_format(why, COLL_ERR_INVALID,
                     "write no thousands separator, and a fraction with a point");
    else if (quantity_may_be_grouped(text))
        error_format(why, COLL_ERR_INVALID, "write no thousands separator");
    return false;
}

static bool text_set(const struct setting *setting, char *field, const char *text,
                     struct error *why)
{
    size_t size = setting_size(setting);
    char own[CONFIG_LIST_SIZE + 1];
    if ((size_t)snprintf(own, size, "%s", text) >= size) {
        error_format(why, COLL_ERR_INVALID, "it may have %zu bytes", size - 1);
        return false;
    }
    if (text_is_among(text, setting->nothing))
        text = "";
    else if (!strcmp(setting->fallback, AUTOMATIC) && !strcasecmp(text, AUTOMATIC))
        text = AUTOMATIC;
    else if (*text && setting->accepts(own, why))
        text = own;
    else
        return false;
    *(char *)mempcpy(field, text, strnlen(text, size - 1)) = '\0';
    return true;
}

coll_status setting_parse(const struct setting *setting, struct config *config, const char *text,
                          struct error *err)
{
    enum { MOST_SHOWN = 120 };
    char *field = (char *)config + setting->offset;
    struct error why = {0};
    if (setting->accepts ? text_set(setting, field, text, &why)
                         : number_set(setting, field, text, &why))
        return COLL_OK;
    return error_set(err, COLL_ERR_INVALID, "%s takes %s, not \"%.*s%s\"%s%s", setting->name,
                     setting->expected, MOST_SHOWN, text, strlen(text) > MOST_SHOWN ? "..." : "",
                     why.status ? ": " : "", why.text);
}

static const char *first_word(char text[CONFIG_TEXT_SIZE], const char *words)
{
    snprintf(text, CONFIG_TEXT_SIZE, "%.*s", (int)strcspn(words, " "), words);
    return text;
}

const char *setting_format(char text[CONFIG_TEXT_SIZE], const struct setting *setting,
                           const struct config *config)
{
    const char *field = (const char *)config + setting->offset;
    if (setting->accepts)
        return *field ? field : first_word(text, setting->nothing);
    uint64_t value;
    memcpy(&value, field, sizeof value);
    if (setting->choices)
        return first_word(text, setting->choices[value]);
    if (setting->highest && value == setting->most)
        return first_word(text, setting->highest);
    return value ? quantity_format(text, setting->units, value)
                 : first_word(text, setting->nothing);
}
