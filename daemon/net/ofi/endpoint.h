/* A connectionless endpoint, with a completion queue and an address vector of its own. */
#pragma once

#include "base/list.h"
#include "daemon/net/ofi/fabric.h"

/* An entry of the address vector. Providers differ on what inserting an address twice means. */
struct contact {
    struct list in_station;
    struct link_address address;
    fi_addr_t handle;
    unsigned users;
    unsigned idle_ticks;
};

struct station {
    struct fabric *fabric;
    struct fid_ep *endpoint; /* NULL while it is closed */
    struct fid_cq *completions;
    struct fid_av *vector;
    struct link_address address;
    bool wakes; /* the fabric's fd tells of its completions */
    struct list contacts;
    size_t contact_count;
};

/* station_close() must follow, after a failure too. */
int station_open(struct station *station, struct fabric *fabric);

/* The provider lets go of all that was posted. Frees the contacts, used or not. */
void station_close(struct station *station);

/* The caller counts as a user. */
int station_contact(struct station *station, const struct link_address *address,
                    struct contact **contact);

/* Forgets contacts that nobody has used for that many calls. */
void station_tick(struct station *station, unsigned patience);

/* Drives the provider, and calls complete() for each operation that is over; error is positive. */
bool station_poll(struct station *station,
                  void (*complete)(void *context, size_t bytes, int error));

bool station_may_sleep(struct station *station);
