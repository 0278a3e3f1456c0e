#include "benchmarks/components/null_fabric.h"

#include "daemon/net/ofi/fabric.h"

#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>

#define RING_ENTRIES 4096

/* For one writer and one reader. A card has one link, so nothing has more. */
struct ring {
    _Alignas(64) _Atomic uint32_t written;
    _Alignas(64) _Atomic uint32_t read;
    _Alignas(64) struct fi_cq_data_entry entries[RING_ENTRIES];
};

/* Everything that is opened on one card. */
struct card {
    struct fid_fabric fabric;
    struct fid_domain domain;
    struct fid_eq events;
    struct fid_cq completions;
    struct fid_pep listener;
    struct fid_ep endpoint;
    struct fid_mr region;
    struct card *peer;
    int fds[2];
    _Atomic uint32_t event; /* that waits to be read, or 0 */
    uint8_t private_data[LINK_PRIVATE_DATA_BYTES];
    struct ring receives, sent, arrived;
};

static unsigned card_count;

static struct card *card_of(const struct fid *fid)
{
    return fid->context;
}

static void ring_push(struct ring *ring, struct fi_cq_data_entry entry)
{
    uint32_t at = atomic_load_explicit(&ring->written, memory_order_relaxed);
    ring->entries[at % RING_ENTRIES] = entry;
    atomic_store_explicit(&ring->written, at + 1, memory_order_release);
}

static bool ring_pop(struct ring *ring, struct fi_cq_data_entry *entry)
{
    uint32_t at = atomic_load_explicit(&ring->read, memory_order_relaxed);
    if (at == atomic_load_explicit(&ring->written, memory_order_acquire))
        return false;
    *entry = ring->entries[at % RING_ENTRIES];
    atomic_store_explicit(&ring->read, at + 1, memory_order_relaxed);
    return true;
}

static ssize_t null_receive(struct fid_ep *endpoint, void *data, UNUSED size_t bytes,
                            UNUSED void *region, UNUSED fi_addr_t from, void *context)
{
    ring_push(&card_of(&endpoint->fid)->receives,
              (struct fi_cq_data_entry){.op_context = context, .flags = FI_RECV, .buf = data});
    return 0;
}

static ssize_t null_send(struct fid_ep *endpoint, const void *data, size_t bytes,
                         UNUSED void *region, UNUSED fi_addr_t to, void *context)
{
    struct card *card = card_of(&endpoint->fid);
    struct fi_cq_data_entry receive;
    if (!ring_pop(&card->peer->receives, &receive))
        return -FI_EAGAIN;
    memcpy(receive.buf, data, receive.len = bytes);
    ring_push(&card->peer->arrived, receive);
    ring_push(&card->sent, (struct fi_cq_data_entry){.op_context = context, .flags = FI_SEND});
    return 0;
}

static ssize_t null_write(struct fid_ep *endpoint, UNUSED const void *data, UNUSED size_t bytes,
                          UNUSED void *region, uint64_t imm_data, UNUSED fi_addr_t to,
                          UNUSED uint64_t address, UNUSED uint64_t key, void *context)
{
    struct card *card = card_of(&endpoint->fid);
    ring_push(
        &card->peer->arrived,
        (struct fi_cq_data_entry){.flags = FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA, .data = imm_data});
    ring_push(&card->sent, (struct fi_cq_data_entry){.op_context = context, .flags = FI_WRITE});
    return 0;
}

static ssize_t null_read_completions(struct fid_cq *queue, void *buffer, size_t room)
{
    struct card *card = card_of(&queue->fid);
    struct fi_cq_data_entry *entries = buffer;
    size_t count = 0;
    while (count < room &&
           (ring_pop(&card->sent, &entries[count]) || ring_pop(&card->arrived, &entries[count])))
        count++;
    return count ? (ssize_t)count : -FI_EAGAIN;
}

static ssize_t null_read_event(struct fid_eq *queue, uint32_t *event, void *buffer,
                               UNUSED size_t room, UNUSED uint64_t flags)
{
    struct card *card = card_of(&queue->fid);
    struct fi_eq_cm_entry *entry = buffer;
    if (!card->event)
        return -FI_EAGAIN;
    *event = atomic_exchange(&card->event, 0);
    entry->fid = &card->endpoint.fid;
    entry->info = *event == FI_CONNREQ ? libfabric.copy_info(NULL) : NULL;
    if (entry->info)
        entry->info->rx_attr->size = RING_ENTRIES;
    memcpy(entry->data, card->private_data, sizeof(card->private_data));
    return sizeof(*entry) + sizeof(card->private_data);
}

static int null_connect(struct fid_ep *endpoint, const void *address, const void *data,
                        size_t bytes)
{
    struct card *card = card_of(&endpoint->fid);
    memcpy((void *)&card->peer, address, sizeof(void *));
    memcpy(card->peer->private_data, data, bytes);
    card->peer->peer = card;
    card->peer->event = FI_CONNREQ;
    return 0;
}

static int null_accept(struct fid_ep *endpoint, UNUSED const void *data, UNUSED size_t bytes)
{
    struct card *card = card_of(&endpoint->fid);
    card->event = card->peer->event = FI_CONNECTED;
    return 0;
}

static int null_get_name(fid_t fid, void *address, size_t *length)
{
    memcpy(address, (const void *)&fid->context, *length = sizeof(void *));
    return 0;
}

static int null_control(struct fid *fid, int command, void *argument)
{
    struct card *card = card_of(fid);
    if (command == FI_GETWAIT)
        *(int *)argument = card->fds[fid == &card->events.fid];
    return 0;
}

static int null_close(UNUSED struct fid *fid)
{
    return 0;
}

static int null_bind(UNUSED struct fid *fid, UNUSED struct fid *other, UNUSED uint64_t flags)
{
    return 0;
}

static int null_listen(UNUSED struct fid_pep *listener)
{
    return 0;
}

static int null_try_wait(UNUSED struct fid_fabric *fabric, UNUSED struct fid **queues,
                         UNUSED int count)
{
    return -FI_EAGAIN;
}

/* Defines a function that hands out one of the card's objects. */
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types
#define OPENER(member, parent_type, attributes_type, type)                                         \
    static int open_##member(struct parent_type *parent,                                           \
                             UNUSED struct attributes_type *attributes, struct type **opened,      \
                             UNUSED void *context)                                                 \
    {                                                                                              \
        *opened = &card_of(&parent->fid)->member;                                                  \
        return 0;                                                                                  \
    }
// NOLINTEND(bugprone-macro-parentheses)
OPENER(domain, fid_fabric, fi_info, fid_domain)
OPENER(listener, fid_fabric, fi_info, fid_pep)
OPENER(events, fid_fabric, fi_eq_attr, fid_eq)
OPENER(completions, fid_domain, fi_cq_attr, fid_cq)
OPENER(endpoint, fid_domain, fi_info, fid_ep)

static int open_region(struct fid *domain, UNUSED const struct fi_mr_attr *attributes,
                       UNUSED uint64_t flags, struct fid_mr **region)
{
    *region = &card_of(domain)->region;
    return 0;
}

static struct {
    struct fi_ops any;
    struct fi_ops_fabric fabric;
    struct fi_ops_domain domain;
    struct fi_ops_mr memory;
    struct fi_ops_eq events;
    struct fi_ops_cq completions;
    struct fi_ops_cm links;
    struct fi_ops_msg messages;
    struct fi_ops_rma writes;
} ops = {{.close = null_close, .bind = null_bind, .control = null_control},
         {.domain = open_domain,
          .passive_ep = open_listener,
          .eq_open = open_events,
          .trywait = null_try_wait},
         {.cq_open = open_completions, .endpoint = open_endpoint},
         {.regattr = open_region},
         {.read = null_read_event},
         {.read = null_read_completions},
         {.getname = null_get_name,
          .listen = null_listen,
          .connect = null_connect,
          .accept = null_accept},
         {.recv = null_receive, .send = null_send},
         {.writedata = null_write}};

static int open_card(UNUSED struct fi_fabric_attr *attributes, struct fid_fabric **fabric,
                     UNUSED void *context)
{
    struct card *card = aligned_alloc(_Alignof(struct card), sizeof(*card));
    if (!card)
        return -FI_ENOMEM;
    struct fid fid = {.context = card, .ops = &ops.any};
    *card = (struct card){
        .fabric = {.fid = fid, .ops = &ops.fabric},
        .domain = {.fid = fid, .ops = &ops.domain, .mr = &ops.memory},
        .events = {.fid = fid, .ops = &ops.events},
        .completions = {.fid = fid, .ops = &ops.completions},
        .listener = {.fid = fid, .cm = &ops.links},
        .endpoint = {.fid = fid, .cm = &ops.links, .msg = &ops.messages, .rma = &ops.writes},
        .region = {.fid = fid},
        .fds = {eventfd(0, 0), eventfd(0, 0)}};
    *fabric = &card->fabric;
    return 0;
}

static int list_cards(UNUSED uint32_t version, UNUSED const char *node, UNUSED const char *service,
                      UNUSED uint64_t flags, UNUSED const struct fi_info *hints,
                      struct fi_info **list)
{
    for (unsigned i = 0; i < card_count; i++, list = &(*list)->next) {
        struct fi_info *info = *list = libfabric.copy_info(NULL);
        if (!info || asprintf(&info->domain_attr->name, "null%u", i) < 0)
            return -FI_ENOMEM;
        info->fabric_attr->name = strdup("null");
        info->fabric_attr->prov_name = strdup("null");
        info->ep_attr->type = FI_EP_MSG;
        info->ep_attr->max_msg_size = SIZE_MAX;
        info->rx_attr->size = RING_ENTRIES;
    }
    return 0;
}

void null_fabric_install(unsigned cards)
{
    if (libfabric_load(&(struct error){0}))
        abort();
    card_count = cards;
    libfabric.get_info = list_cards;
    libfabric.open_fabric = open_card;
}
