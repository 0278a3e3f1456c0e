/*
 * An FI_EP_RDM endpoint, with a completion queue and an address vector of its own. Its port owns
 * it.
 */
#pragma once

#include "base/list.h"
#include "daemon/net/ofi/fabric.h"

/* An entry of the address vector. Providers differ on what inserting an address twice means. */
struct av_entry {
    struct list in_endpoint;
    struct link_address address;
    fi_addr_t handle;
    unsigned users;
    unsigned idle_ticks;
};

/* The start of whatever a completion names. */
struct rdm_operation {
    struct fi_context2 context; /* the provider's, in the modes FI_CONTEXT and FI_CONTEXT2 */
    void (*complete)(struct rdm_operation *operation, size_t bytes, const char *error);
};

struct rdm_endpoint {
    struct fabric *fabric;
    struct fid_ep *endpoint; /* NULL while it is closed */
    struct fid_cq *completions;
    struct fid_av *vector;
    struct link_address address;
    bool wakes; /* the fabric's fd tells of its completions */
    struct list av_entries;
    size_t av_entry_count;
};

/* rdm_endpoint_close() must follow, after a failure too. */
int rdm_endpoint_open(struct rdm_endpoint *rdm, struct fabric *fabric);

/* The provider lets go of all that was posted. Frees the AV entries, used or not. */
void rdm_endpoint_close(struct rdm_endpoint *rdm);

/* Finds or inserts the AV entry. The caller counts as a user of it. */
int rdm_endpoint_resolve(struct rdm_endpoint *rdm, const struct link_address *address,
                         struct av_entry **av_entry);

/* Call it at intervals. Removes the AV entries that nobody has used for so many. */
void rdm_endpoint_tick(struct rdm_endpoint *rdm, unsigned most_idle_ticks);

/* Drives the provider, and completes the operations that are over. */
bool rdm_endpoint_poll(struct rdm_endpoint *rdm, const struct link_events *events, void *context);

bool rdm_endpoint_may_sleep(struct rdm_endpoint *rdm);
