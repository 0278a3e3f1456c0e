#include "daemon/config/setting.h"

#include "base/text.h"
#include "daemon/config/syntax.h"
#include "proto/limits.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>
#include <syslog.h>

/* There is no level below info, so that is the most that "debug" can ask for. */
static const char *const levels[] = {[LOG_ERR] = "error err",
                                     [LOG_WARNING] = "warning warn",
                                     [LOG_NOTICE] = "notice",
                                     [LOG_INFO] = "info debug"};

#define SWITCH_SETTING(constant, key, unused)                                                      \
    {.name = #key,                                                                                 \
     .offset = offsetof(struct config, tuning.from[SWITCH_##constant]),                            \
     .fallback = AUTOMATIC,                                                                        \
     .nothing = AUTOMATIC,                                                                         \
     .highest = "never off",                                                                       \
     .reloads = true,                                                                              \
     .tunes = true,                                                                                \
     .units = units_of_bytes,                                                                      \
     .least = 1,                                                                                   \
     .most = SWITCH_NEVER,                                                                         \
     .expected = "a size, such as 64K, never or auto"},
#define QUOTA                                                                                      \
    .reloads = true, .units = units_of_things, .least = 1, .most = INT64_MAX,                      \
    .highest = "unlimited", .expected = "a whole number, at least 1, or unlimited"
#define NAMED(field) .name = #field, .offset = offsetof(struct config, field)
#define TIMEOUT                                                                                    \
    .units = units_of_milliseconds, .least = 100, .most = 60 * 60 * 1000,                          \
    .expected = "a time from 100 ms to 1 h, with its unit"

/* docs/configuration.md and colld.conf describe each. */
const struct setting settings[] = {
    {NAMED(socket), .fallback = DEFAULT_SOCKET, .accepts = syntax_socket_path,
     .expected = "a path of 1 to 107 bytes"},
    {NAMED(admin_socket), .fallback = AUTOMATIC, .nothing = WORDS_FOR_NONE,
     .accepts = syntax_socket_path, .expected = "a path of 1 to 107 bytes, auto or none"},
    {NAMED(node_name), .fallback = AUTOMATIC, .accepts = syntax_node_name,
     .expected = "a printable name of up to 64 bytes"},
    {NAMED(log_level), .fallback = "info", .reloads = true, .choices = levels, .least = LOG_ERR,
     .most = LOG_INFO, .expected = "error, warning, notice or info"},
    {NAMED(memory_limit), .fallback = "none", .reloads = true,
     .nothing = WORDS_FOR_NONE " unlimited", .takes_percent = true, .units = units_of_bytes,
     .least = MIB, .most = INT64_MAX,
     .expected = "none, or a size of at least 1M, such as 64M, 1.5G or 80%"},
    {NAMED(metrics_listen), .fallback = "none", .nothing = WORDS_FOR_NONE,
     .accepts = syntax_listen_address_with_port,
     .expected = "host:port, [IPv6]:port, *:port or none"},
    {NAMED(metrics_labels), .fallback = "numbers", .reloads = true,
     .choices = (const char *const[]){"numbers", "names"}, .most = 1,
     .expected = "numbers or names"},
    {NAMED(user_connections), .fallback = "4096", QUOTA},
    {NAMED(user_communicators), .fallback = "16384", QUOTA},
    {NAMED(user_regions), .fallback = "32768", QUOTA},
    {NAMED(user_host_memory), .fallback = AUTOMATIC, .reloads = true, .nothing = AUTOMATIC,
     .units = units_of_bytes, .least = MIB, .most = INT64_MAX, .highest = "unlimited none",
     .takes_percent = true,
     .expected = "auto, unlimited, or a size of at least 1M, such as 64G or 80%"},
    {NAMED(user_gpu_memory), .fallback = "4 TiB", .reloads = true, .units = units_of_bytes,
     .least = MIB, .most = INT64_MAX, .highest = "unlimited",
     .expected = "unlimited, or a size of at least 1M, such as 64G"},
    {NAMED(gpu_idle_timeout), .fallback = "30 s", .reloads = true, TIMEOUT},
    {NAMED(exit_when_idle), .fallback = "none", .nothing = WORDS_FOR_NONE,
     .units = units_of_milliseconds, .least = 100, .most = 60 * 60 * 1000,
     .expected = "none, or a time from 100 ms to 1 h, with its unit"},
    {NAMED(key_file), .fallback = AUTOMATIC, .reloads = true, .nothing = WORDS_FOR_NONE,
     .accepts = syntax_path, .expected = "a path, auto or none"},
    {NAMED(listen), .fallback = AUTOMATIC, .nothing = WORDS_FOR_NONE,
     .accepts = syntax_listen_address,
     .expected = "host, host:port, [IPv6]:port, *:port, auto or none"},
    {NAMED(advertise), .fallback = AUTOMATIC, .reloads = true, .nothing = AUTOMATIC,
     .accepts = syntax_public_address, .expected = "host, host:port, [IPv6]:port or auto"},
    {NAMED(peer_ports), .fallback = AUTOMATIC, .reloads = true, .nothing = AUTOMATIC,
     .accepts = syntax_ports, .expected = "auto, or ports and ranges, such as 7000, 8000-8009"},
    {NAMED(connect_timeout), .fallback = "10 s", .reloads = true, TIMEOUT},
    {NAMED(peer_timeout), .fallback = "5 s", .reloads = true, TIMEOUT},
    {NAMED(interfaces), .fallback = AUTOMATIC, .nothing = AUTOMATIC, .accepts = syntax_interfaces,
     .is_list = true,
     .expected = "auto, or names, patterns, addresses or subnets, such as eth0, ib*, ^docker*"},
    {NAMED(trusted_interfaces), .fallback = "none", .nothing = WORDS_FOR_NONE,
     .accepts = syntax_trusted_interfaces, .is_list = true,
     .expected = "none, or names, patterns, addresses or subnets, such as ib*, 10.1.0.0/16"},
    {NAMED(tcp_streams), .fallback = AUTOMATIC, .nothing = AUTOMATIC, .units = units_of_things,
     .least = 1, .most = 32, .expected = "auto, or a number from 1 to 32"},
    {NAMED(provider), .fallback = AUTOMATIC, .nothing = AUTOMATIC, .accepts = syntax_provider,
     .expected = "auto, or a libfabric provider such as tcp or verbs"},
    {NAMED(gpu_transfers), .fallback = AUTOMATIC,
     .choices = (const char *const[]){"staged", "direct", AUTOMATIC}, .most = GPU_TRANSFERS_AUTO,
     .expected = "auto, staged or direct"},
    {NAMED(tuning_file), .fallback = AUTOMATIC, .reloads = true, .nothing = WORDS_FOR_NONE,
     .accepts = syntax_path, .expected = "a path, auto or none"},
    SWITCH_POINTS(SWITCH_SETTING) // each with its comma
    {0},
};

/* The Levenshtein distance. Both texts are shorter than CONFIG_NAME_SIZE. */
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
