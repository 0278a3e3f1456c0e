/*
 * Transfers between daemons: tagged sends and receives, like MPI's. This is the interface, and the
 * folder protocol/ implements it.
 *
 * The daemon has one *net*. A *net comm* is one communicator's view of its nodes. The links beneath
 * it are made on demand, and shared by all net comms. A send meets the receive that has the same
 * net comm, pair of nodes and label, whichever is posted first.
 *
 * A *rail* is one network interface of this node, in one IP family if it has both. A *path* joins a
 * rail to one of another node's, and is found to work by trying it. Large transfers are striped
 * over the paths that do.
 *
 * net_create() may run on any thread. After it, one thread owns the net and makes all calls: in the
 * daemon, the engine's. Callbacks run only inside net_poll() and net_close(), and may post
 * transfers and close net comms.
 */
#pragma once

#include "base/error.h"
#include "base/list.h"

#include <sys/socket.h>

#define NET_ADDRESS_BYTES 1536
#define NET_EAGER_BYTES (16 * KIB)
#define NET_MAX_RAILS 32 /* sets of rails are 32-bit masks */
#define NET_NAME_BYTES 64
#define NET_HANDICAP_BYTES 256
#define NET_WHY_BYTES 128

struct net;
struct net_comm;

/* Zero is the default of every field. */
struct net_options {
    /* As libfabric names it. Else $FI_PROVIDER, else the first of efa, cxi, verbs, tcp to open. */
    const char *provider;
    /* See interface_list.h. Else all that are up, and loopback only if there is no other. */
    const char *interfaces;
    bool gpu_memory; /* ask the provider for FI_HMEM, and do without if it has none */
};

struct net_rail {
    char name[NET_NAME_BYTES];    /* "eth0", "mlx5_0" */
    char address[NET_NAME_BYTES]; /* to show */
    char pci_address[16];         /* "0000:3b:00.0", or empty */
    uint32_t megabits;            /* per second; 0 if unknown */
};

/* What a net uses. It never changes, so any thread may read it until net_close(). */
struct net_info {
    char provider[NET_NAME_BYTES];
    uint32_t fabric_major, fabric_minor; /* libfabric's version */
    bool connected;                      /* the kind of endpoint */
    bool gpu_memory;                     /* the provider has FI_HMEM; see net_reaches() */
    uint32_t rail_count;
    struct net_rail rails[NET_MAX_RAILS];
    char warning[ERROR_TEXT_SIZE]; /* what is wanted but not used; or empty */
    /* Why it fell back from RDMA, or may lock too little memory; or empty. Peers learn it too. */
    char handicap[NET_HANDICAP_BYTES];
};

enum net_path_state {
    NET_PATH_TRYING,
    NET_PATH_UP,
    NET_PATH_SPARE,      /* not tried, since a faster one or its twin works */
    NET_PATH_NO_ROUTE,   /* no rail of this node leads to that address */
    NET_PATH_UNANSWERED, /* connecting failed, or nothing came back in time */
    NET_PATH_REFUSED,    /* a daemon answered, but refused the link */
    NET_PATH_ENDED,      /* it was up */
};

struct net_path {
    enum net_path_state state;
    uint32_t rail;                /* ours; means nothing with NET_PATH_NO_ROUTE */
    char address[NET_NAME_BYTES]; /* of the other node's rail, to show */
    char why[NET_WHY_BYTES];      /* if it failed */
    uint64_t bytes_written;       /* by this node, eager data aside */
};

enum net_memory { NET_MEMORY_HOST, NET_MEMORY_CUDA, NET_MEMORY_HIP };

/*
 * All that another daemon needs to link to this one, as an opaque blob. It holds a secret: never
 * show it. Only the first net_address_length() bytes need travel; the rest are zeros.
 */
struct net_address {
    uint8_t bytes[NET_ADDRESS_BYTES];
};

struct net_label {
    uint64_t operation;
    uint64_t op_queue;
    uint32_t round;
    uint32_t tag;
};

/* The caller owns it, and keeps it and the data in place until done() has run, exactly once. */
struct net_transfer {
    uint32_t node; /* index into the net comm's net addresses */
    struct net_label label;
    void *data;
    size_t bytes; /* not 0 */
    /*
     * Send without waiting for the receiver's CTS; at most NET_EAGER_BYTES. The callers bound
     * how many are unmatched. A send and a receive that differ in this or in bytes never meet:
     * both stay pending until the net comm closes.
     */
    bool eager;
    void (*done)(struct net_transfer *transfer, bool delivered);

    /* GPU memory only where net_reaches() says so, and never eager. The two ends may differ. */
    enum net_memory memory;
    int device; /* the vendor's ordinal */
    /* A bit for each rail that is near the data; 0 for all. The receiver's choice counts. */
    uint32_t rails;

    _Alignas(16) unsigned char state[160]; /* the net's own */
};

/* Loads libfabric and listens on each rail, on any free port. Slow. */
coll_status net_create(const struct net_options *options, struct net **net, struct error *err);

/*
 * Gives peers up to half a second to read what was reported as delivered, then cuts all links,
 * completes all transfers and frees the net comms that are still open. Takes NULL.
 */
void net_close(struct net *net);

const struct net_address *net_address(const struct net *net);
size_t net_address_length(const struct net_address *address);
const struct net_info *net_info(const struct net *net);

/* The address of its first rail, or "" if it is malformed. Any thread may call this. */
const char *net_address_show(const struct net *net, const struct net_address *address,
                             char text[NET_NAME_BYTES]);

/* Whether a net comm could include that node. An error uses `other` and `self` as their names. */
coll_status net_address_check(const struct net *net, const struct net_address *address,
                              const char *other, const char *self, struct error *err);

/* For net_transfer.rails: those nearest a PCI device, or 0 if none is nearer than the others. */
uint32_t net_rails_near(const struct net *net, const char *pci_address);

/* Whether transfers may name this GPU memory. Tries to register it, so ask once for each GPU. */
bool net_reaches(struct net *net, enum net_memory memory, int device, void *data, size_t bytes);

/*
 * All nodes pass the same id and net addresses, and open the net comm before any posts on it. An id
 * is never used again, since frames of the old net comm may be on their way. lost() runs at most
 * once: when a link that this net comm still needs fails, or cannot be made. A node that closes its
 * end is not lost; transfers with it just stay pending.
 */
coll_status net_comm_open(struct net *net, uint64_t id, const struct net_address *addresses,
                          uint32_t node_count, uint32_t self,
                          void (*lost)(void *context, uint32_t node, const char *why),
                          void *context, struct net_comm **net_comm, struct error *err);

/*
 * Frees the net comm; lost() will not run again. What was reported as delivered still arrives.
 * Pending transfers complete, perhaps undelivered, once the network can no longer touch their
 * data. If a node keeps that waiting for seconds, its link is cut. Takes NULL.
 */
void net_comm_close(struct net_comm *net_comm);

/*
 * Makes room for an incast of so many transfers, in a few rounds each, to arrive before this node
 * posts its own. Returns the most bytes that each may have if it is eager.
 */
size_t net_comm_expect_incast(struct net_comm *net_comm, uint64_t transfers);

/*
 * The paths to a node as they stand, or as they ended; lost() may call this. Returns how many: 0
 * before the first attempt to link.
 */
uint32_t net_comm_paths(const struct net_comm *net_comm, uint32_t node,
                        struct net_path paths[NET_MAX_RAILS]);

/*
 * Never fail and never block: trouble is reported through lost(), and after it through done() of
 * the transfers with that node. The node must not be this one.
 */
void net_send(struct net_comm *net_comm, struct net_transfer *transfer);
void net_receive(struct net_comm *net_comm, struct net_transfer *transfer);

/*
 * Sends what was posted, with the small messages for one node in one packet, and handles what has
 * arrived. Returns whether anything happened.
 */
bool net_poll(struct net *net);

/* Turns readable when net_poll() has work, provided net_may_sleep() was the last call. */
int net_fd(const struct net *net);

/* How many nanoseconds the caller may sleep on net_fd(): 0 for not now, UINT64_MAX for ever. */
uint64_t net_may_sleep(struct net *net);
