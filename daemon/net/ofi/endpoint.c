#include "daemon/net/ofi/endpoint.h"

#include "daemon/net/ofi/listener.h"

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>

#define MAX_CONTACTS 32768

static int station_open_queues(struct station *station)
{
    struct fabric *fabric = station->fabric;
    struct fi_av_attr attributes = {.type = fabric->info->domain_attr->av_type};
    station->wakes = !fabric_open_completions(fabric, FI_WAIT_FD, &station->completions);
    int error =
        station->wakes ? 0 : fabric_open_completions(fabric, FI_WAIT_NONE, &station->completions);
    return error ? error : fi_av_open(fabric->domain, &attributes, &station->vector, NULL);
}

int station_open(struct station *station, struct fabric *fabric)
{
    *station = (struct station){.fabric = fabric};
    list_init(&station->contacts);
    size_t length = sizeof(station->address.bytes);
    int error = station_open_queues(station);
    if (!error)
        error = fi_endpoint(fabric->domain, fabric->info, &station->endpoint, NULL);
    if (!error)
        error = fi_ep_bind(station->endpoint, &station->vector->fid, 0);
    if (!error)
        error = fi_ep_bind(station->endpoint, &station->completions->fid, FI_TRANSMIT | FI_RECV);
    if (!error)
        error = fi_enable(station->endpoint);
    if (!error)
        error = fi_getname(&station->endpoint->fid, station->address.bytes, &length);
    if (error)
        return error;
    station->address.length = (uint16_t)length;
    listener_guard(&station->address);
    return 0;
}

void station_close(struct station *station)
{
    if (!station->fabric)
        return;
    if (station->wakes)
        fabric_watch(station->fabric, &station->completions->fid, EPOLL_CTL_DEL);
    fabric_release(station->endpoint);
    fabric_release(station->vector);
    fabric_release(station->completions);
    list_for_each(struct contact, contact, &station->contacts, in_station)
        free(contact);
    *station = (struct station){0};
}

/* The provider reads as much as its format has, or up to a zero. */
static bool station_understands(const struct station *station, const struct link_address *address)
{
    if (station->fabric->info->addr_format == FI_ADDR_STR)
        return address->length > 0 && address->bytes[address->length - 1] == '\0';
    return address->length == station->address.length;
}

static int station_insert(struct station *station, const struct link_address *address,
                          struct contact **contact)
{
    if (!station_understands(station, address))
        return -EAFNOSUPPORT;
    struct contact *added =
        station->contact_count < MAX_CONTACTS ? calloc(1, sizeof(*added)) : NULL;
    if (!added)
        return -FI_ENOMEM;
    _Alignas(struct sockaddr_storage) uint8_t padded[sizeof(struct sockaddr_storage)] = {0};
    memcpy(padded, address->bytes, address->length);
    int count = fi_av_insert(station->vector, padded, 1, &added->handle, 0, NULL);
    if (count != 1) {
        free(added);
        return count < 0 ? count : -FI_EADDRNOTAVAIL;
    }
    added->address = *address;
    added->users = 1;
    list_append(&station->contacts, &added->in_station);
    station->contact_count++;
    *contact = added;
    return 0;
}

int station_contact(struct station *station, const struct link_address *address,
                    struct contact **contact)
{
    list_for_each(struct contact, known, &station->contacts, in_station) {
        if (known->address.length == address->length &&
            memcmp(known->address.bytes, address->bytes, address->length) == 0) {
            known->users++;
            known->idle_ticks = 0;
            *contact = known;
            return 0;
        }
    }
    return station_insert(station, address, contact);
}

/* Not at once, since an injected message may still be on its way through the entry. */
void station_tick(struct station *station, unsigned patience)
{
    if (!station->endpoint)
        return;
    list_for_each(struct contact, contact, &station->contacts, in_station) {
        if (contact->users > 0 || ++contact->idle_ticks <= patience)
            continue;
        fi_av_remove(station->vector, &contact->handle, 1, 0);
        list_remove(&contact->in_station);
        station->contact_count--;
        free(contact);
    }
}

bool station_poll(struct station *station, void (*complete)(void *context, size_t bytes, int error))
{
    struct fi_cq_data_entry entries[FABRIC_COMPLETIONS_PER_READ];
    errno = 0; /* tcp 1.17 takes a stale EAGAIN for the result of reading a closed socket */
    ssize_t count = fi_cq_read(station->completions, entries, ARRAY_SIZE(entries));
    for (ssize_t i = 0; i < count; i++)
        if (entries[i].op_context && !(entries[i].flags & FI_REMOTE_WRITE))
            complete(entries[i].op_context, entries[i].len, 0);
    if (count != -FI_EAVAIL)
        return count > 0;

    struct fi_cq_err_entry entry = {0};
    if (fi_cq_readerr(station->completions, &entry, 0) > 0 && entry.op_context &&
        !(entry.flags & FI_REMOTE_WRITE))
        complete(entry.op_context, 0, entry.err ? abs(entry.err) : FI_EIO);
    return true;
}

bool station_may_sleep(struct station *station)
{
    if (!station->wakes)
        return true;
    struct fid *queue = &station->completions->fid;
    return fi_trywait(station->fabric->fabric, &queue, 1) == FI_SUCCESS;
}
