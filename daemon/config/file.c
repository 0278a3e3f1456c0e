#include "daemon/config/file.h"

#include "base/text.h"
#include "daemon/config/setting.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#define SECTION "colld"
#define MOST_SETTINGS 64

struct reader {
    struct config *config;
    struct problems *problems;
    const char *path;
    bool only_tuning;
    unsigned line;
    char section[CONFIG_NAME_SIZE];
    unsigned set_on[MOST_SETTINGS]; /* the line */
};

/* A comment starts with # or ;, outside quotes, and first on the line or after a space. */
static void cut_comment(char *line)
{
    char quote = 0;
    for (char *at = line; *at; at++) {
        bool first = at == line || isspace((unsigned char)at[-1]) || at[-1] == '=';
        if (quote) {
            if (*at == quote)
                quote = 0;
        } else if (first && strchr("\"'", *at)) {
            quote = *at;
        } else if ((first || strchr("\"'", at[-1])) && strchr("#;", *at)) {
            *at = '\0';
            return;
        }
    }
}

/* Takes the curly quotes of word processors too. Returns NULL if the closing one is missing. */
static char *unquote(char *value)
{
    static const char *const quotes[][2] = {
        {"\"", "\""}, {"'", "'"}, {"\u201c", "\u201d"}, {"\u2018", "\u2019"}};
    for (size_t i = 0; i < ARRAY_SIZE(quotes); i++) {
        size_t size = strlen(quotes[i][0]), length = strlen(value);
        if (strncmp(value, quotes[i][0], size) != 0)
            continue;
        if (length < 2 * size || strcmp(value + length - size, quotes[i][1]) != 0)
            return NULL;
        value[length - size] = '\0';
        return value + size;
    }
    return value;
}

static coll_status reader_set(struct reader *reader, const char *name, char *value,
                              struct error *err)
{
    if (*reader->section && strcasecmp(reader->section, SECTION) != 0)
        return error_set(err, COLL_ERR_INVALID,
                         "%s is in the unknown section [%s]; use [" SECTION "], or none", name,
                         reader->section);
    const struct setting *setting = setting_find(name, err);
    if (!setting)
        return err->status;
    if (reader->only_tuning && !setting->tunes)
        return error_set(err, COLL_ERR_INVALID,
                         "%s is no switch point: move it to the configuration file", setting->name);
    unsigned *set_on = &reader->set_on[setting - settings];
    if (*set_on)
        return error_set(err, COLL_ERR_INVALID, "%s is already set on line %u", setting->name,
                         *set_on);
    *set_on = reader->line;
    const char *text = unquote(value);
    if (!text && !setting->is_list) /* whose entries may each have their own */
        return error_set(err, COLL_ERR_INVALID, "%s lacks its closing quote", value);
    if (setting_parse(setting, reader->config, text ? text : value, err))
        return err->status;
    char shown[CONFIG_TEXT_SIZE];
    if (text && setting->units && quantity_may_be_grouped(text))
        problems_warn(reader->problems, "%s:%u: %s = %s is read as %s, with a decimal point",
                      reader->path, reader->line, setting->name, text,
                      setting_format(shown, setting, reader->config));
    return COLL_OK;
}

static coll_status reader_take_line(struct reader *reader, char *line, struct error *err)
{
    static const char mark[] = "\xef\xbb\xbf", no_break_space[] = "\xc2\xa0";
    for (char *at = line; (at = strstr(at, no_break_space));) /* from a web page */
        at[0] = at[1] = ' ';
    char *text = text_trim(line + (strncmp(line, mark, strlen(mark)) ? 0 : strlen(mark)));
    if (strchr(text, '\r'))
        return error_set(err, COLL_ERR_INVALID, "lines must end in LF or CRLF, not CR");
    cut_comment(text);
    text = text_trim(text);
    if (!*text)
        return COLL_OK;
    char *end = strpbrk(text, *text == '[' ? "]" : "=:");
    if (!end || (*text == '[' && end[1] && !strchr("#;", end[1])))
        return error_set(err, COLL_ERR_INVALID, "expected \"name = value\", not \"%.60s\"", text);
    *end = '\0';
    if (*text != '[')
        return reader_set(reader, text_trim(text), text_trim(end + 1), err);
    snprintf(reader->section, sizeof reader->section, "%s", text_trim(text + 1));
    return COLL_OK;
}

static void reader_take_lines(struct reader *reader, FILE *stream)
{
    CLEANUP(free_pointer) char *line = NULL;
    size_t room = 0;
    for (ssize_t length; (length = getline(&line, &room, stream)) >= 0;) {
        struct error err;
        reader->line++;
        if (strlen(line) != (size_t)length) {
            problems_error(reader->problems, "%s:%u: this is not UTF-8 text: save it as such",
                           reader->path, reader->line);
            return;
        }
        if (reader_take_line(reader, line, &err))
            problems_error(reader->problems, "%s:%u: %s", reader->path, reader->line, err.text);
    }
    if (!feof(stream))
        problems_error(reader->problems, "cannot read %s: %s", reader->path, strerror(errno));
}

static FILE *file_open(const char *path, const char **why)
{
    /* Without blocking, since a reload runs on the control loop. */
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat file;
    FILE *stream = NULL;
    if (fd < 0 || fstat(fd, &file))
        *why = strerror(errno);
    else if (!S_ISREG(file.st_mode) && strcmp(path, "/dev/null") != 0)
        *why = "it is not a regular file";
    else if (file.st_size > (off_t)MIB)
        *why = "it is larger than 1 MiB";
    else if (!(stream = fdopen(fd, "r")))
        *why = "out of memory";
    if (!stream)
        close_fd(&fd);
    return stream;
}

void config_read_file(struct config *config, const char *path, bool only_tuning,
                      struct problems *problems)
{
    const char *why = NULL;
    FILE *stream = file_open(path, &why);
    if (!stream) {
        problems_error(problems, "cannot read %s: %s", path, why);
        return;
    }
    struct reader reader = {
        .config = config, .problems = problems, .path = path, .only_tuning = only_tuning};
    reader_take_lines(&reader, stream);
    fclose(stream);
}
