/* Short files of /proc and /sys. Not read with stdio, since a call's wait allocates nothing. */
#pragma once

#define KERNEL_FILE_BYTES 2048

/* Returns `text`, which is empty if there is no such file. */
__attribute__((format(printf, 2, 3))) char *kernel_file_read(char text[KERNEL_FILE_BYTES],
                                                             const char *path_format, ...);
