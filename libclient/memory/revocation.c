#include "libclient/memory/revocation.h"

#include "base/util.h"

#include <string.h>
#include <sys/mman.h>

struct pages {
    size_t first, end;
};

static size_t page_bytes(void)
{
    return (size_t)sysconf(_SC_PAGESIZE);
}

static struct pages pages_of(struct byte_range mapping, struct byte_range range)
{
    size_t offset = (size_t)(range.start - mapping.start);
    return (struct pages){offset / page_bytes(), divide_up(offset + range.bytes, page_bytes())};
}

/* Moves pages->first to the next run that is still shared, and returns its length in pages. */
static size_t pages_find_shared(const uint8_t *revoked, struct pages *pages)
{
    while (pages->first < pages->end && revoked[pages->first])
        pages->first++;
    const uint8_t *next = memchr(revoked + pages->first, 1, pages->end - pages->first);
    return (next ? (size_t)(next - revoked) : pages->end) - pages->first;
}

/* While it is read-only, the kernel reserves no memory for it. */
bool revocation_init(struct revocation *revocation, int fd, size_t bytes)
{
    void *twin = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE | MAP_NORESERVE, fd, 0);
    *revocation = (struct revocation){.twin = twin == MAP_FAILED ? NULL : twin};
    return revocation->twin;
}

/* Where pages have moved out of the twin, something else may be mapped by now. */
void revocation_clear(struct revocation *revocation, size_t bytes)
{
    size_t page = page_bytes();
    struct pages pages = {0, revocation->revoked ? bytes / page : 0};
    for (size_t run; pages.end && (run = pages_find_shared(revocation->revoked, &pages));
         pages.first += run)
        munmap(revocation->twin + pages.first * page, run * page);
    if (revocation->twin && !revocation->revoked)
        munmap(revocation->twin, bytes);
    free(revocation->revoked);
}

bool revocation_remap(struct revocation *revocation, struct byte_range mapping,
                      struct byte_range range)
{
    size_t page = page_bytes();
    if (!revocation->revoked && !(revocation->revoked = calloc(mapping.bytes / page, 1)))
        return false;
    struct pages pages = pages_of(mapping, range);
    for (size_t run; (run = pages_find_shared(revocation->revoked, &pages));) {
        char *from = revocation->twin + pages.first * page;
        if (mprotect(from, run * page, PROT_READ | PROT_WRITE) ||
            mremap(from, run * page, run * page, MREMAP_MAYMOVE | MREMAP_FIXED,
                   mapping.start + pages.first * page) == MAP_FAILED)
            return false;
        memset(revocation->revoked + pages.first, 1, run);
    }
    return true;
}

/* Other threads may read an input, or write between a buffer's blocks, so the write is atomic. */
__attribute__((no_sanitize("thread"))) void revocation_copy(struct byte_range range)
{
    size_t page = page_bytes();
    for (uint64_t at = 0; at < range.bytes; at += page - (uintptr_t)(range.start + at) % page) {
        volatile char *byte = range.start + at;
        char value = 0;
        while (!__atomic_compare_exchange_n(byte, &value, value, false, __ATOMIC_SEQ_CST,
                                            __ATOMIC_SEQ_CST))
            continue;
    }
}

bool revocation_touches(const struct revocation *revocation, struct byte_range mapping,
                        struct byte_range range)
{
    struct pages pages = pages_of(mapping, range);
    return revocation->revoked &&
           memchr(revocation->revoked + pages.first, 1, pages.end - pages.first);
}
