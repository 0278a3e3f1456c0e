#include "base/kernel_file.h"

#include "base/util.h"

#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>

char *kernel_file_read(char text[KERNEL_FILE_BYTES], const char *path_format, ...)
{
    char path[PATH_MAX];
    va_list arguments;
    va_start(arguments, path_format);
    vsnprintf(path, sizeof path, path_format, arguments);
    va_end(arguments);
    CLEANUP(close_fd) int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t bytes = fd < 0 ? 0 : read(fd, text, KERNEL_FILE_BYTES - 1);
    text[bytes < 0 ? 0 : bytes] = '\0';
    return text;
}
