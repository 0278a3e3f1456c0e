/* Descriptors that can be told apart after a trip through a socket, and a count to find leaks. */
#pragma once

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static inline int descriptor_marked(off_t mark)
{
    int fd = memfd_create("marked", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, mark))
        abort();
    return fd;
}

static inline off_t descriptor_mark(int fd)
{
    struct stat file;
    return fstat(fd, &file) ? -1 : file.st_size;
}

static inline int descriptor_count(void)
{
    int count = 0;
    for (int fd = 0; fd < 256; fd++)
        count += fcntl(fd, F_GETFD) >= 0;
    return count;
}
