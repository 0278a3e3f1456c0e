/*
 * Carries chunks between the ranks of different nodes. This is the interface, and the folder
 * protocol/ implements it.
 *
 * The daemon has one *net*. A *net comm* is one communicator's view of it. The links beneath are
 * made on demand, and shared by all net comms. Ranks post chunks into their net queues, whose
 * header (proto/net_queue.h) says how sends meet receives. The daemon posts its own as *transfers*.
 *
 * A *rail* is an endpoint on one NIC of this node, with a *progress thread* of its own. A *path*
 * joins a rail to one of another node's, and is found to work by trying it. Unless both rails are
 * *trusted*, all that crosses it is encrypted and authenticated. When a path fails, its chunks take
 * another, or wait until it is back.
 *
 * net_create() may run on any thread. After it, one thread owns the net and makes the calls that do
 * not say otherwise: in the daemon, the engine's. Callbacks run on it, inside net_poll() and
 * net_close(), and may post transfers and close net comms.
 */
#pragma once

#include "base/error.h"
#include "base/mailbox.h"
#include "proto/collective/collective.h"
#include "proto/net_queue.h"

#include <sys/socket.h>

#define NET_ADDRESS_BYTES 1536
#define NET_EAGER_BYTES (64 * KIB) /* a larger chunk waits for its receive, whatever its flags */
#define NET_MAX_RAILS 32           /* sets of rails are 32-bit masks */
#define NET_NAME_BYTES 64
#define NET_HANDICAP_BYTES 256
#define NET_WHY_BYTES 128
#define NET_PCI_BYTES 16
#define NET_MAX_FAULTY_PATHS 256

struct net;
struct net_comm;
struct net_pool;

/* Zero is the default of every field. */
struct net_options {
    /* As libfabric names it. Else $FI_PROVIDER, else the first of efa, cxi, verbs, tcp to open. */
    const char *provider;
    /* See interface_list.h. Else all that are up, and loopback only if there is no other. */
    const char *interfaces;
    const char *trusted_interfaces; /* in the same syntax. Else none. */
    uint32_t tcp_streams; /* rails for each interface; else as its speed and the cores allow */
    bool gpu_memory;      /* ask the provider for FI_HMEM, and do without if it has none */
    void (*note)(const char *text); /* for the log, on any thread */
};

struct net_rail {
    char name[NET_NAME_BYTES];       /* "eth0", "mlx5_0" */
    char address[NET_NAME_BYTES];    /* to show */
    char pci_address[NET_PCI_BYTES]; /* "0000:3b:00.0", or empty */
    bool trusted;
    uint32_t megabits; /* per second; 0 if unknown */
};

/* What a net uses. It never changes, so any thread may read it until net_close(). */
struct net_info {
    char provider[NET_NAME_BYTES];
    uint32_t fabric_major, fabric_minor; /* libfabric's version */
    bool connected;                      /* the kind of endpoint */
    bool gpu_memory;                     /* the provider has FI_HMEM */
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
    bool sealed;                  /* if it has been up */
    uint64_t bytes_written;       /* by this node, eager data aside */
};

struct net_faulty_path {
    uint32_t rail;
    char address[NET_NAME_BYTES];
    uint64_t faults;
};

enum net_memory { NET_MEMORY_HOST, NET_MEMORY_CUDA, NET_MEMORY_HIP };

/*
 * All that another daemon needs to link to this one, as an opaque blob. It holds a secret: never
 * show it. Only the first net_address_length() bytes need travel; the rest are zeros.
 */
struct net_address {
    uint8_t bytes[NET_ADDRESS_BYTES];
};

/* A range of host or GPU memory. */
struct net_buffer {
    uint8_t *data;
    size_t bytes;
    enum net_memory memory;
    int device; /* the vendor's ordinal */
    /* If it is set, a progress thread calls it after a write, before that counts as arrived. */
    bool (*flush)(void *context);
    void *context;
};

/* A send meets the receive that has the same label. */
struct net_label {
    uint64_t seq;
    uint32_t round, tag;
    uint16_t sender, receiver; /* ranks */
    bool is_transfer;          /* NET_TRANSFER */
};

/* What one end says of a chunk. If the other end says otherwise, the net comm fails. */
struct net_chunk {
    struct net_label label;
    struct signature signature;
    uint32_t bytes;
    bool eager; /* NET_MAY_BE_EAGER */
};

/* The caller owns it, and keeps it and the data in place until done() has run, exactly once. */
struct net_transfer {
    struct net_chunk chunk;
    void *data;
    /* That holds the data. Without one it is host memory that no NIC sees, and is copied. */
    struct net_pool *pool;
    /* If it was not delivered, a late write may yet reach a receive's pool. */
    void (*done)(struct net_transfer *transfer, bool delivered);

    struct message message; /* these two are the net's own */
    bool delivered;
};

/* One of a net comm's ranks on this node. */
struct net_member {
    uint32_t rank;
    struct net_queue *queues[NET_QUEUE_KINDS]; /* or NULL */
    char pci_address[NET_PCI_BYTES];           /* of its GPU, or empty */
    /* Any thread may fill an empty entry. The pools must last until closed(). */
    _Atomic(struct net_pool *) pools[NET_POOLS];
};

enum net_fault_kind {
    NET_FAULT_LOST,     /* a link that it needs has failed, or cannot be made */
    NET_FAULT_MISMATCH, /* a send and its receive differ */
    NET_FAULT_MEMBER,   /* a member's command cannot be carried out */
};

struct net_fault {
    enum net_fault_kind kind;
    uint32_t node;                  /* that is lost */
    uint32_t rank;                  /* of the member */
    struct net_chunk send, receive; /* that differ */
    struct error err;               /* why, unless it is a mismatch */
};

/* What a member makes the net hold. */
enum net_cost {
    NET_COST_PENDING, /* its own chunks that are under way */
    NET_COST_HELD,    /* what other nodes have sent it before it asked */
    NET_COSTS
};

/* Users have equal shares of each path and thread. Weights, from 1, divide one user's. */
struct net_sharer {
    uint32_t user, weight;
};

struct net_listener {
    /* At most once, and not after net_comm_close(). A node that closes its end is not lost. */
    void (*failed)(void *context, const struct net_fault *fault);
    /* The last call. Its transfers are done, and the net has let go of its queues and pools. */
    void (*closed)(void *context);
    /* On a progress thread, after it has added to a member's counter. */
    void (*counted)(void *context, uint32_t member);
    /* On one, if set: a member needs so much memory now. Any error refuses it. */
    coll_status (*charge)(void *context, uint32_t member, enum net_cost cost, uint64_t bytes,
                          struct error *err);
};

/* The listener and the arrays, but for the addresses, must last until closed(). */
struct net_comm_options {
    uint64_t id; /* never used again, since frames of the old net comm may be on their way */
    const struct net_address *addresses; /* [node] */
    uint32_t node_count, self, size;
    const uint32_t *node_of, *member_of; /* [rank] */
    struct net_member *members;
    uint32_t member_count;
    int doorbell; /* an eventfd, or -1 without queues */
    struct net_sharer sharer;
    const struct net_listener *listener;
    void *context;
};

/* Loads libfabric, listens on each rail, on any free port, and starts the threads. Slow. */
coll_status net_create(const struct net_options *options, struct net **net, struct error *err);

/*
 * Gives peers up to half a second to read what was reported as delivered, then cuts all links,
 * closes the net comms that are still open, and deregisters the pools that remain. Takes NULL.
 */
void net_close(struct net *net);

/* Makes it wait so many nanoseconds for later outages, and at least 10 s. On any thread. */
void net_outlast(struct net *net, uint64_t outage_time);

const struct net_address *net_address(const struct net *net);
size_t net_address_length(const struct net_address *address);
const struct net_info *net_info(const struct net *net);

/* The address of its first rail, or "" if it is malformed. Any thread may call this. */
const char *net_address_show(const struct net *net, const struct net_address *address,
                             char text[NET_NAME_BYTES]);

/* Whether a net comm could include that node. An error uses `other` and `self` as their names. */
coll_status net_address_check(const struct net *net, const struct net_address *address,
                              const char *other, const char *self, struct error *err);

/* Whether that node trusts all of its rails. Only then may GPU pools meet it. */
bool net_address_is_trusted(const struct net_address *address);

/* How many of a rail's links have ended unasked. On any thread. */
uint64_t net_rail_faults(const struct net *net, uint32_t rail);

/* The same for each of the first paths that have had any. Returns how many there are. */
uint32_t net_faulty_paths(struct net *net, struct net_faulty_path paths[NET_MAX_FAULTY_PATHS]);

/* Finds a path that is sealed only because its other end does not trust it. On any thread. */
bool net_find_distrusted_path(struct net *net, struct net_path *found);

/* Registers memory with every trusted rail. Slow; for any thread but a progress thread. */
coll_status net_pool_create(struct net *net, const struct net_buffer *buffer,
                            struct net_pool **pool, struct error *err);

/*
 * On such a thread, also after net_close(). Nothing may name the pool any more. Returns false if a
 * write with a lost node may still be under way: the addresses must then never be used again, so
 * the net has put blank pages in place of host memory, which the caller must not unmap. Takes NULL.
 */
bool net_pool_destroy(struct net_pool *pool);

/* Of all pools. On any thread. */
uint64_t net_pooled_bytes(enum net_memory memory);

/* All nodes pass the same id, addresses and ranks, and open the net comm before any posts on it. */
coll_status net_comm_open(struct net *net, const struct net_comm_options *options,
                          struct net_comm **net_comm, struct error *err);

/*
 * Sends that have completed still arrive. Pending transfers complete, perhaps undelivered, and
 * closed() follows. If a node keeps that waiting for seconds, its link is cut. Takes NULL.
 */
void net_comm_close(struct net_comm *net_comm);

/*
 * The paths to a node as they stand, or as they ended; failed() may call this. Returns how many: 0
 * before the first attempt to link.
 */
uint32_t net_comm_paths(const struct net_comm *net_comm, uint32_t node,
                        struct net_path paths[NET_MAX_RAILS]);

/* Raises last[sender] to the seq of each send whose data waits here for that member's receive. */
void net_comm_held_sends(struct net_comm *net_comm, uint32_t member, uint64_t last[]);

/* Never fail and never block. After failed(), done() may wait until the net comm is closed. */
void net_send(struct net_comm *net_comm, struct net_transfer *transfer);
void net_receive(struct net_comm *net_comm, struct net_transfer *transfer);

/* Runs the callbacks that are due. Returns whether there were any; very cheap if not. */
bool net_poll(struct net *net);

/* After net_may_sleep() has returned true, net_fd() turns readable when net_poll() has work. */
bool net_may_sleep(struct net *net);
int net_fd(const struct net *net);
