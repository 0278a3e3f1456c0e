/* The INI file. inih splits lines into sections, names and values; the rest is here. */
#include "daemon/config/setting.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <ini.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

#define SECTION "colld"
#define MOST_SETTINGS 64

struct reader {
    struct config *config;
    FILE *stream;
    bool only_tuning;
    unsigned line;
    unsigned set_on[MOST_SETTINGS]; /* the line */
    struct fault fault;
};

static char *trim(char *text)
{
    while (isspace((unsigned char)*text))
        text++;
    for (char *end = text + strlen(text); end > text && isspace((unsigned char)end[-1]);)
        *--end = '\0';
    return text;
}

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

/* Hands inih one line without its comment, and without the indent that would continue a value. */
static char *next_line(char *line, int size, void *context)
{
    static const char mark[] = "\xef\xbb\xbf", no_break_space[] = "\xc2\xa0";
    struct reader *reader = context;
    CLEANUP(free_pointer) char *whole = NULL;
    ssize_t length = reader->fault.status ? -1 : getline(&whole, &(size_t){0}, reader->stream);
    if (length < 0)
        return NULL;
    reader->line++;
    bool binary = strlen(whole) != (size_t)length;
    for (char *at = whole; (at = strstr(at, no_break_space));) /* from a web page */
        at[0] = at[1] = ' ';
    char *text = trim(whole + (strncmp(whole, mark, strlen(mark)) ? 0 : strlen(mark)));
    bool unsplit = strchr(text, '\r');
    cut_comment(text);
    if (binary)
        fault_format(&reader->fault, COLL_ERR_INVALID, "this is not UTF-8 text: save it as such");
    else if (unsplit)
        fault_format(&reader->fault, COLL_ERR_INVALID, "lines must end in LF or CRLF, not CR");
    else if (snprintf(line, (size_t)size, "%s", trim(text)) >= size)
        fault_format(&reader->fault, COLL_ERR_INVALID, "a line may have %d bytes", size - 1);
    return reader->fault.status ? NULL : line;
}

static coll_status reader_set(struct reader *reader, const char *section, const char *name,
                              const char *value)
{
    char text[2 * CONFIG_TEXT_SIZE];
    snprintf(text, sizeof text, "%s", section);
    if (*section && strcasecmp(trim(text), SECTION) != 0)
        return fault_set(&reader->fault, COLL_ERR_INVALID,
                         "%s is in the unknown section [%s]; use [" SECTION "], or none", name,
                         section);
    const struct setting *setting = setting_find(name, &reader->fault);
    if (!setting)
        return reader->fault.status;
    if (reader->only_tuning && !setting->tunes)
        return fault_set(&reader->fault, COLL_ERR_INVALID,
                         "%s is no switch point: move it to the configuration file", setting->name);
    unsigned *set_on = &reader->set_on[setting - settings];
    if (*set_on)
        return fault_set(&reader->fault, COLL_ERR_INVALID, "%s is already set on line %u",
                         setting->name, *set_on);
    *set_on = reader->line;
    int length = (int)strlen(value), quoted = *value && strchr("\"'", *value);
    if (quoted && (length < 2 || value[length - 1] != *value))
        return fault_set(&reader->fault, COLL_ERR_INVALID, "%s lacks its closing quote", value);
    snprintf(text, sizeof text, "%.*s", length - 2 * quoted, value + quoted);
    return setting_parse(setting, reader->config, text, &reader->fault);
}

static int on_pair(void *context, const char *section, const char *name, const char *value)
{
    return !reader_set(context, section, name, value);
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

coll_status config_read_file(struct config *config, const char *path, bool only_tuning,
                             struct fault *fault)
{
    const char *why = NULL;
    struct reader reader = {
        .config = config, .stream = file_open(path, &why), .only_tuning = only_tuning};
    if (!reader.stream)
        return fault_set(fault, COLL_ERR_INVALID, "cannot read %s: %s", path, why);
    int line = ini_parse_stream(next_line, &reader, on_pair, &reader);
    bool broken = line < 0 || ferror(reader.stream);
    fclose(reader.stream);
    if (broken)
        return fault_set(fault, COLL_ERR_INVALID, "cannot read %s: %s", path, strerror(errno));
    if (line && (!reader.fault.status || (unsigned)line < reader.line))
        return fault_set(fault, COLL_ERR_INVALID, "%s:%d: expected \"name = value\"", path, line);
    if (reader.fault.status)
        return fault_set(fault, COLL_ERR_INVALID, "%s:%u: %s", path, reader.line,
                         reader.fault.text);
    return COLL_OK;
}
