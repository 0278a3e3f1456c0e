/* Memory of any kind, with an image on the host through which tests fill and check it. */
#pragma once

#include "tests/support/check.h"

#define BUFFER_INLINE_BYTES (40 * KIB)

struct buffer;

struct memory {
    const char *name;
    void (*allocate)(struct buffer *buffer); /* sets base */
    void (*release)(struct buffer *buffer);
    /* A copy that is done when it returns. NULL if the CPU may use the memory. */
    void (*copy)(void *to, const void *from, size_t bytes);
    bool read_only;
};

struct buffer {
    const struct memory *memory; /* NULL if there is no buffer */
    coll_client *client;
    uint8_t *base;
    uint8_t *image; /* base itself, if the CPU may use that */
    size_t bytes;
    _Alignas(16) uint8_t inline_bytes[BUFFER_INLINE_BYTES];
};

extern const struct memory memory_heap;
extern const struct memory memory_stack; /* inside the struct; what does not fit is on the heap */
extern const struct memory memory_read_only;
extern const struct memory memory_shared; /* coll_mem_alloc() */

void buffer_allocate(struct buffer *buffer, const struct memory *memory, coll_client *client,
                     size_t bytes);
void buffer_release(struct buffer *buffer);

/* Writes to the image go between these two. */
void buffer_begin_writing(struct buffer *buffer);
void buffer_end_writing(struct buffer *buffer);

/* Brings the image up to date. */
void buffer_read(struct buffer *buffer);
