#include "daemon/config/config.h"

#include "base/text.h"
#include "daemon/config/address.h"
#include "daemon/config/file.h"
#include "daemon/config/setting.h"
#include "daemon/config/syntax.h"
#include "proto/admin/admin.h"
#include "proto/limits.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#define CREDENTIAL "cluster.key"

/* A file that cannot be examined counts as existing, so that reading it reports why. */
static bool may_exist(const char *path)
{
    return !access(path, F_OK) || errno != ENOENT;
}

/*
 * The file comes first, since systemd's copy of it follows no reload and hides its mode. The unit
 * passes a blank line where there is no file.
 */
static void key_locate(char path[CONFIG_TEXT_SIZE])
{
    const char *credentials = getenv("CREDENTIALS_DIRECTORY");
    struct stat copy;
    snprintf(path, CONFIG_TEXT_SIZE, "%s/" CREDENTIAL, credentials ? credentials : "");
    if (!credentials || !access(DEFAULT_KEY_FILE, R_OK) || stat(path, &copy) || copy.st_size <= 1)
        snprintf(path, CONFIG_TEXT_SIZE, "%s", may_exist(DEFAULT_KEY_FILE) ? DEFAULT_KEY_FILE : "");
}

/* A switch point comes from the settings, or else the tuning file, or else the defaults. */
static void tuning_load(struct config *config, bool system, struct problems *problems)
{
    struct config tuned = {0};
    if (!strcmp(config->tuning_file, AUTOMATIC))
        snprintf(config->tuning_file, CONFIG_TEXT_SIZE, "%s",
                 system && may_exist(DEFAULT_TUNING_FILE) ? DEFAULT_TUNING_FILE : "");
    if (*config->tuning_file)
        config_read_file(&tuned, config->tuning_file, true, problems);
    tuning_complete(&config->tuning, tuned.tuning.from, SWITCH_COUNT);
    tuning_complete(&config->tuning, default_tuning.from, SWITCH_COUNT);
}

static bool addresses_collide(const char *first, const char *second)
{
    struct host_port a, b;
    struct error ignored;
    return !host_port_parse(&a, first, &ignored) && !host_port_parse(&b, second, &ignored) &&
           !strcmp(a.port, b.port) && strcmp(a.port, "0") != 0 &&
           (!strcmp(a.host, b.host) || text_is_among(a.host, "* ::") ||
            text_is_among(b.host, "* ::"));
}

static void conflicts_find(struct config *config, struct problems *problems)
{
    if (*config->listen && !*config->key_file && !host_port_may_be_loopback(config->listen)) {
        problems_error(problems, "cannot listen on %s: " LOOPBACK_ONLY, config->listen);
        config->listen[0] = '\0'; /* so that no later check says it again */
    }
    if (addresses_collide(config->listen, config->metrics_listen))
        problems_error(problems, "listen (%s) and metrics_listen (%s) need different ports",
                       config->listen, config->metrics_listen);
    if (!strcmp(config->socket, config->admin_socket))
        problems_error(problems, "socket and admin_socket need different paths, not both %s",
                       config->socket);
}

static void config_complete(struct config *config, bool system, struct problems *problems)
{
    struct error err;
    char host[LONGEST_NODE_NAME + 1] = "";
    if (!strcmp(config->node_name, AUTOMATIC) && !gethostname(host, sizeof host))
        text_escape(config->node_name, LONGEST_NODE_NAME + 1, host);
    if (!strcmp(config->admin_socket, AUTOMATIC))
        admin_socket_for(config->admin_socket, config->socket);
    if (!strcmp(config->key_file, AUTOMATIC)) {
        config->key_file[0] = '\0';
        if (system)
            key_locate(config->key_file);
    }
    if (*config->key_file && cluster_key_read(&config->key, config->key_file, &err))
        problems_error(problems, "%s", err.text);
    if (!strcmp(config->listen, AUTOMATIC)) {
        config->listen[0] = '\0';
        if (config->key.present)
            snprintf(config->listen, CONFIG_TEXT_SIZE, "*:%d", DEFAULT_PORT);
    }
    conflicts_find(config, problems);
    tuning_load(config, system, problems);
}

coll_status config_load(struct config *config, const struct config_source *source,
                        struct error *err)
{
    *config = (struct config){0};
    for (const struct setting *setting = settings; setting->name; setting++)
        if (setting_parse(setting, config, setting->fallback, err))
            return err->status;
    const char *file = source->file;
    if (!file && source->system && may_exist(DEFAULT_CONFIG_FILE))
        file = DEFAULT_CONFIG_FILE;
    struct problems problems = {.report = source->report};
    if (file)
        config_read_file(config, file, false, &problems);
    for (size_t i = 0; i < source->override_count; i++) {
        const struct setting *setting = setting_find(source->overrides[i].name, err);
        if (!setting || setting_parse(setting, config, source->overrides[i].value, err))
            problems_error(&problems, "%s", err->text);
    }
    config_complete(config, source->system, &problems);
    *err = problems.first;
    return err->status;
}

void config_update(struct config *config, const struct config *fresh, char *ignored, size_t size)
{
    *ignored = '\0';
    for (const struct setting *setting = settings; setting->name; setting++) {
        char before[CONFIG_TEXT_SIZE], after[CONFIG_TEXT_SIZE];
        if (setting->reloads)
            memcpy((char *)config + setting->offset, (const char *)fresh + setting->offset,
                   setting_size(setting));
        else if (strcmp(setting_format(before, setting, config),
                        setting_format(after, setting, fresh)) != 0)
            text_append(ignored, size, "%s%s", *ignored ? ", " : "", setting->name);
    }
    config->key = fresh->key;
}

void config_print(const struct config *config, FILE *stream)
{
    for (const struct setting *setting = settings; setting->name; setting++) {
        char text[CONFIG_TEXT_SIZE], shown[CONFIG_LIST_SIZE];
        text_escape(shown, sizeof shown, setting_format(text, setting, config));
        const char *quote = strpbrk(shown, "#;'") ? "\"" : "";
        fprintf(stream, "%s = %s%s%s\n", setting->name, quote, shown, quote);
    }
    char fingerprint[FINGERPRINT_SIZE];
    if (config->key.present)
        fprintf(stream, "# The key's fingerprint is %s.\n",
                cluster_key_fingerprint(fingerprint, &config->key));
}
