#include "libclient/gpu/host_copies.h"

#include "gpu/api.h"
#include "libclient/gpu/host_function.h"

struct host_copies {
    size_t count, room;
    struct host_copy {
        void *to;
        const void *from;
        size_t bytes;
    } copies[];
};

int host_copies_add(struct host_copies **copies, void *to, const void *from, size_t bytes)
{
    struct host_copies *all = *copies;
    size_t count = all ? all->count : 0;
    if (!all || count == all->room) {
        all = realloc(*copies, sizeof *all + (2 * count + 1) * sizeof *all->copies);
        if (!all)
            free(*copies);
        if (!(*copies = all))
            return API_OUT_OF_MEMORY;
        all->room = 2 * count + 1;
    }
    all->copies[count] = (struct host_copy){to, from, bytes};
    all->count = count + 1;
    return 0;
}

static void host_copies_run(void *argument)
{
    struct host_copies *all = argument;
    for (size_t i = 0; i < all->count; i++)
        memcpy(all->copies[i].to, all->copies[i].from, all->copies[i].bytes);
}

int host_copies_enqueue(struct host_copies **copies, const struct call *call, void *stream)
{
    struct host_copies *all = *copies;
    *copies = NULL;
    return all ? host_function_enqueue(call, stream, host_copies_run, all) : 0;
}
