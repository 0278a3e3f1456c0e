/*
 * Takes pages of shared host memory away from the other processes, and the NICs, that use them.
 * Each allocation has a second, private mapping of its file. Moving part of that over the shared
 * one changes no byte, so other threads may go on using the rest of a page meanwhile. A write to
 * each page then copies it, and from there on the others have only the old one. The client's memory
 * lock guards the struct.
 */
#pragma once

#include "kernels/launch/launch.h"

struct revocation {
    char *twin;       /* the private mapping, less what has been moved; or NULL */
    uint8_t *revoked; /* a byte for each page, once any has been */
};

/* Returns false, with errno set, if the file cannot be mapped. */
bool revocation_init(struct revocation *revocation, int fd, size_t bytes);
void revocation_clear(struct revocation *revocation, size_t bytes);

/* The range lies within the shared mapping. Returns false unless all of its pages were moved. */
bool revocation_remap(struct revocation *revocation, struct byte_range mapping,
                      struct byte_range range);

/* Makes the copies, which takes long. It follows revocation_remap(). */
void revocation_copy(struct byte_range range);

bool revocation_touches(const struct revocation *revocation, struct byte_range mapping,
                        struct byte_range range);
