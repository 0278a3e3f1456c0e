#include "daemon/net/ofi/endpoint.h"

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>

#define MAX_AV_ENTRIES 32768

static int rdm_endpoint_open_queues(struct rdm_endpoint *rdm)
{
    struct fabric *fabric = rdm->fabric;
    struct fi_av_attr attributes = {.type = fabric->info->domain_attr->av_type};
    rdm->wakes = !fabric_open_completions(fabric, FI_WAIT_FD, &rdm->completions);
    int error = rdm->wakes ? 0 : fabric_open_completions(fabric, FI_WAIT_NONE, &rdm->completions);
    return error ? error : fi_av_open(fabric->domain, &attributes, &rdm->vector, NULL);
}

int rdm_endpoint_open(struct rdm_endpoint *rdm, struct fabric *fabric)
{
    *rdm = (struct rdm_endpoint){.fabric = fabric};
    list_init(&rdm->av_entries);
    size_t length = sizeof(rdm->address.bytes);
    int error = rdm_endpoint_open_queues(rdm);
    if (!error)
        error = fi_endpoint(fabric->domain, fabric->info, &rdm->endpoint, NULL);
    if (!error)
        error = fi_ep_bind(rdm->endpoint, &rdm->vector->fid, 0);
    if (!error)
        error = fi_ep_bind(rdm->endpoint, &rdm->completions->fid, FI_TRANSMIT | FI_RECV);
    if (!error)
        error = fi_enable(rdm->endpoint);
    if (!error)
        error = fi_getname(&rdm->endpoint->fid, rdm->address.bytes, &length);
    if (error)
        return error;
    rdm->address.length = (uint16_t)length;
    return 0;
}

void rdm_endpoint_close(struct rdm_endpoint *rdm)
{
    if (!rdm->fabric)
        return;
    if (rdm->wakes)
        fabric_watch(rdm->fabric, &rdm->completions->fid, EPOLL_CTL_DEL);
    fabric_release(rdm->endpoint);
    fabric_release(rdm->vector);
    fabric_release(rdm->completions);
    list_for_each(struct av_entry, av_entry, &rdm->av_entries, in_endpoint)
        free(av_entry);
    *rdm = (struct rdm_endpoint){0};
}

/* The provider reads as much as its format has, or up to a zero. */
static bool rdm_endpoint_understands(const struct rdm_endpoint *rdm,
                                     const struct link_address *address)
{
    if (rdm->fabric->info->addr_format == FI_ADDR_STR)
        return address->length > 0 && address->bytes[address->length - 1] == '\0';
    return address->length == rdm->address.length;
}

static int rdm_endpoint_insert(struct rdm_endpoint *rdm, const struct link_address *address,
                               struct av_entry **av_entry)
{
    if (!rdm_endpoint_understands(rdm, address))
        return -EAFNOSUPPORT;
    struct av_entry *added =
        rdm->av_entry_count < MAX_AV_ENTRIES ? calloc(1, sizeof(*added)) : NULL;
    if (!added)
        return -FI_ENOMEM;
    _Alignas(struct sockaddr_storage) uint8_t padded[sizeof(struct sockaddr_storage)] = {0};
    memcpy(padded, address->bytes, address->length);
    int count = fi_av_insert(rdm->vector, padded, 1, &added->handle, 0, NULL);
    if (count != 1) {
        free(added);
        return count < 0 ? count : -FI_EADDRNOTAVAIL;
    }
    added->address = *address;
    added->users = 1;
    list_append(&rdm->av_entries, &added->in_endpoint);
    rdm->av_entry_count++;
    *av_entry = added;
    return 0;
}

int rdm_endpoint_resolve(struct rdm_endpoint *rdm, const struct link_address *address,
                         struct av_entry **av_entry)
{
    list_for_each(struct av_entry, known, &rdm->av_entries, in_endpoint) {
        if (known->address.length == address->length &&
            memcmp(known->address.bytes, address->bytes, address->length) == 0) {
            known->users++;
            known->idle_ticks = 0;
            *av_entry = known;
            return 0;
        }
    }
    return rdm_endpoint_insert(rdm, address, av_entry);
}

/* Not at once, since an injected message may still be on its way through the entry. */
void rdm_endpoint_tick(struct rdm_endpoint *rdm, unsigned most_idle_ticks)
{
    if (!rdm->endpoint)
        return;
    list_for_each(struct av_entry, av_entry, &rdm->av_entries, in_endpoint) {
        if (av_entry->users > 0 || ++av_entry->idle_ticks <= most_idle_ticks)
            continue;
        fi_av_remove(rdm->vector, &av_entry->handle, 1, 0);
        list_remove(&av_entry->in_endpoint);
        rdm->av_entry_count--;
        free(av_entry);
    }
}

static void rdm_complete(struct rdm_operation *operation, uint64_t flags, size_t bytes,
                         const char *error)
{
    if (operation && !(flags & FI_REMOTE_WRITE))
        operation->complete(operation, bytes, error);
}

bool rdm_endpoint_poll(struct rdm_endpoint *rdm, const struct link_events *events, void *context)
{
    struct fi_cq_data_entry entries[FABRIC_COMPLETIONS_PER_READ];
    errno = 0; /* tcp 1.17 takes a stale EAGAIN for the result of reading a closed socket */
    ssize_t count = fi_cq_read(rdm->completions, entries, ARRAY_SIZE(entries));
    for (ssize_t i = 0; i < count; i++) {
        if ((entries[i].flags & FI_REMOTE_WRITE) && (entries[i].flags & FI_REMOTE_CQ_DATA))
            events->written(context, (uint32_t)entries[i].data);
        rdm_complete(entries[i].op_context, entries[i].flags, entries[i].len, NULL);
    }
    if (count != -FI_EAVAIL)
        return count > 0;

    char why[NET_WHY_BYTES];
    struct fi_cq_err_entry entry = {0};
    if (fi_cq_readerr(rdm->completions, &entry, 0) > 0)
        rdm_complete(entry.op_context, entry.flags, 0,
                     fabric_describe_completion(rdm->completions, &entry, why));
    return true;
}

bool rdm_endpoint_may_sleep(struct rdm_endpoint *rdm)
{
    if (!rdm->wakes)
        return true;
    struct fid *queue = &rdm->completions->fid;
    return fi_trywait(rdm->fabric->fabric, &queue, 1) == FI_SUCCESS;
}
