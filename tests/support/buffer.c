#include "tests/support/buffer.h"

#include <sys/mman.h>

static void heap_allocate(struct buffer *buffer)
{
    buffer->base = malloc(buffer->bytes);
}

static void heap_release(struct buffer *buffer)
{
    if (buffer->base != buffer->inline_bytes)
        free(buffer->base);
}

static void stack_allocate(struct buffer *buffer)
{
    bool fits = buffer->bytes <= sizeof buffer->inline_bytes;
    buffer->base = fits ? buffer->inline_bytes : malloc(buffer->bytes);
}

static void pages_allocate(struct buffer *buffer)
{
    buffer->base = mmap(NULL, buffer->bytes, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(buffer->base != MAP_FAILED);
}

static void pages_release(struct buffer *buffer)
{
    CHECK(munmap(buffer->base, buffer->bytes) == 0);
}

static void shared_allocate(struct buffer *buffer)
{
    CHECK_OK(coll_mem_alloc(buffer->client, buffer->bytes, COLL_HOST, (void **)&buffer->base));
}

static void shared_release(struct buffer *buffer)
{
    CHECK_OK(coll_mem_free(buffer->client, buffer->base));
}

const struct memory memory_heap = {"malloc", heap_allocate, heap_release, NULL, false};
const struct memory memory_stack = {"stack", stack_allocate, heap_release, NULL, false};
const struct memory memory_read_only = {"read-only", pages_allocate, pages_release, NULL, true};
const struct memory memory_shared = {"coll_mem_alloc", shared_allocate, shared_release, NULL,
                                     false};

void buffer_allocate(struct buffer *buffer, const struct memory *memory, coll_client *client,
                     size_t bytes)
{
    buffer->memory = memory;
    buffer->client = client;
    buffer->bytes = bytes;
    memory->allocate(buffer);
    buffer->image = memory->copy ? malloc(bytes) : buffer->base;
    CHECK(buffer->base && buffer->image);
}

void buffer_release(struct buffer *buffer)
{
    if (!buffer->memory)
        return;
    if (buffer->memory->copy)
        free(buffer->image);
    buffer->memory->release(buffer);
    buffer->memory = NULL;
}

void buffer_begin_writing(struct buffer *buffer)
{
    if (buffer->memory->read_only)
        CHECK(mprotect(buffer->base, buffer->bytes, PROT_READ | PROT_WRITE) == 0);
}

void buffer_end_writing(struct buffer *buffer)
{
    if (buffer->memory->read_only)
        CHECK(mprotect(buffer->base, buffer->bytes, PROT_READ) == 0);
    if (buffer->memory->copy)
        buffer->memory->copy(buffer->base, buffer->image, buffer->bytes);
}

void buffer_read(struct buffer *buffer)
{
    if (buffer->memory->copy)
        buffer->memory->copy(buffer->image, buffer->base, buffer->bytes);
}
