#include "base/program.h"

#include "base/text.h"
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void program_complain(const char *format, ...)
{
    char text[1024], escaped[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s: %s\n", program_invocation_short_name,
            text_escape(escaped, sizeof escaped, text));
}

bool program_number(const char *option, const char *text, uint64_t least, uint64_t most,
                    uint64_t *value)
{
    if (text_to_number(text, most, value) && *value >= least)
        return true;
    return program_fail("%s takes a number from %" PRIu64 " to %" PRIu64 ", not \"%s\"", option,
                        least, most, text);
}

void program_refuse_option(int result, char *const *argv)
{
    if (result == ':')
        program_complain("%s needs a value", argv[optind - 1]);
    else if (optopt > 0 && optopt <= CHAR_MAX)
        program_complain("unknown option -%c: see --help", optopt);
    else
        program_complain("unknown option %s: see --help", argv[optind - 1]);
}

const char *program_locate(const char *name, char path[PATH_MAX])
{
    ssize_t length = readlink("/proc/self/exe", path, PATH_MAX - 1);
    char *slash = length > 0 ? memrchr(path, '/', (size_t)length) : NULL;
    if (!slash)
        return name;
    slash[1] = '\0';
    text_append(path, PATH_MAX, "%s", name);
    return access(path, F_OK) == 0 ? path : name;
}
