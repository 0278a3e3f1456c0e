#include "daemon/comm/reattach.h"

#include "base/process.h"
#include "daemon/comm/form.h"
#include "daemon/comm/shrink_client.h"
#include "daemon/core/sibling.h"
#include "daemon/device/host.h"
#include "daemon/session/pacing.h"

#include <sys/stat.h>

#define REVIEW_MS 20

struct reattachment {
    uv_timer_t timer;
    struct list node;
    struct communicator *communicator;
    struct stat file;
    struct charge charge; /* while no membership pays for the communicator */
    bool awaited[];       /* [member] */
};

static struct list reattachments = {&reattachments, &reattachments};

bool reattach_awaits(const struct communicator *communicator, uint32_t member)
{
    return communicator->reattachment && communicator->reattachment->awaited[member];
}

/* No daemon has made handles faster than the clock runs, so that bounds them. */
coll_status reattach_check(const struct session *session, const Colld__Join *join,
                           struct error *err)
{
    bool valid = !*join->coordinator && !join->shrink && !join->repair && !join->spare &&
                 !join->parent && !join->vacancies && join->reattach < clock_now();
    list_for_each(struct membership, membership, &session->memberships, of_session)
        valid &= membership->handle != join->reattach;
    return valid ? COLL_OK : error_set(err, COLL_ERR_INVALID, "the request to reattach is invalid");
}

/* --- Those who have not come --- */

static void on_closed(uv_handle_t *handle)
{
    free(CONTAINER_OF(handle, struct reattachment, timer));
}

static void reattachment_end(struct reattachment *reattachment)
{
    reattachment->communicator->reattachment = NULL;
    close_fd(&reattachment->communicator->shm_fd);
    charge_refund(&reattachment->charge);
    list_remove(&reattachment->node);
    uv_close((uv_handle_t *)&reattachment->timer, on_closed);
}

/* A rank that failed without a daemon could tell nobody. */
static void communicator_inherit_failure(struct communicator *communicator)
{
    struct error said, err;
    if (!shm_read_error(&communicator->rank_map.shm, true, &said))
        return;
    error_from_peer(&err, said.status, said.text);
    communicator_fail(communicator, &err, true);
}

static void member_review(struct reattachment *reattachment, uint32_t member)
{
    struct communicator *communicator = reattachment->communicator;
    const struct rank_block *rank_block = &communicator->rank_map.shm.rank_blocks[member];
    bool lives = shm_member_is_locked(communicator->shm_fd, member, &(uint32_t){0});
    bool departed = rank_block->departed;
    if (lives && !departed && !rank_block->left && !service.stopping)
        return;
    communicator_inherit_failure(communicator);
    /* One that never got this communicator may go on in the one that it came from. */
    uint32_t standing = rank_block->standing;
    if (!(standing & STANDING_ARRIVED) ||
        standing & (STANDING_MOVED | (departed ? STANDING_DERIVED : 0)))
        shrink_client_note_move(communicator->shrink_client, member);
    reattachment->awaited[member] = false;
    communicator_remove(communicator, member, !departed);
}

static void reattachment_review(struct reattachment *reattachment)
{
    struct communicator *communicator = reattachment->communicator;
    bool awaits = false, has_members = false;
    communicator_inherit_failure(communicator);
    for (uint32_t member = 0; member < communicator->rank_map.shm.members; member++) {
        if (reattachment->awaited[member])
            member_review(reattachment, member);
        awaits |= reattachment->awaited[member];
        has_members |= communicator->memberships[member] != NULL;
    }
    charge_refund(&reattachment->charge);
    if (!awaits)
        reattachment_end(reattachment);
    else if (!has_members)
        charge_adopt(&reattachment->charge, communicator->rank_map.account, QUOTA_COMMUNICATORS, 1);
}

static void on_review(uv_timer_t *timer)
{
    struct reattachment *reattachment = CONTAINER_OF(timer, struct reattachment, timer);
    struct account *account = reattachment->communicator->rank_map.account;
    uint64_t start = clock_now();
    if (!service.stopping && !pacing_allows(account))
        return;
    reattachment_review(reattachment);
    pacing_note_work(account, start);
}

/* --- The first to come --- */

static bool daemon_runs(uint64_t daemon)
{
    list_for_each(struct sibling, sibling, siblings_all(), node)
        if (sibling->report->daemon == daemon)
            return true;
    return daemon == service.id;
}

/* Undoes what the last daemon had begun. A rank that was waiting for that has failed. */
static void segment_reset(const struct shm *shm)
{
    shm->header->daemon_asleep = 0;
    for (int use = 0; use < USE_COUNT; use++)
        shm->header->in_use[use] = 0;
    for (uint32_t member = 0; member < shm->members; member++)
        shm->rank_blocks[member].accepted = shm->rank_blocks[member].submitted;
}

static coll_status segment_claim(struct communicator *communicator, uint32_t size,
                                 struct error *err)
{
    struct shm *shm = &communicator->rank_map.shm;
    if (shm_map(shm, communicator->shm_fd, size, size, err))
        return err->status;
    uint64_t last = shm->header->daemon;
    if (daemon_runs(last) ||
        !atomic_compare_exchange_strong(&shm->header->daemon, &last, service.id))
        return error_set(err, COLL_ERR_INVALID, "its other ranks have gone on without this one");
    segment_reset(shm);
    return COLL_OK;
}

/* The segment's word is taken only for a process that has ended, so it can point at no other. */
static void members_find_pids(const struct communicator *communicator, uint32_t *pids)
{
    const struct shm *shm = &communicator->rank_map.shm;
    for (uint32_t member = 0; member < shm->members; member++) {
        uint32_t said = shm->rank_blocks[member].pid;
        if (!shm_member_is_locked(communicator->shm_fd, member, &pids[member]) &&
            !process_is_alive(said))
            pids[member] = said;
    }
}

/* What a coordinator would send for the membership's communicator. Valid until the next call. */
static const Colld__Peer__Form *form_for(struct membership *membership)
{
    static uint32_t zeros[MAX_LOCAL_RANKS], ranks[MAX_LOCAL_RANKS];
    static Colld__Peer__Node node = COLLD__PEER__NODE__INIT, *nodes = &node;
    static Colld__Peer__Form form = COLLD__PEER__FORM__INIT;
    for (uint32_t rank = 0; rank < membership->size; rank++)
        ranks[rank] = global_rank(membership->labels.global_ranks, rank);
    node.name = service.node;
    node.daemon = service.id;
    form.n_nodes = 1;
    form.nodes = &nodes;
    form.n_node_of_rank = form.n_pid_of_rank = form.n_join_ids = membership->size;
    form.node_of_rank = form.pid_of_rank = zeros;
    form.n_global_of_rank = membership->labels.numbered ? membership->size : 0;
    form.global_of_rank = ranks;
    form.n_tuning = SWITCH_COUNT;
    form.tuning = membership->join.tuning.from;
    return &form;
}

static coll_status communicator_rebuild(struct communicator *communicator,
                                        const Colld__Peer__Form *form, struct error *err)
{
    uint32_t size = (uint32_t)form->n_node_of_rank;
    if (rank_map_fill(&communicator->rank_map, form, err) || segment_claim(communicator, size, err))
        return err->status;
    members_find_pids(communicator, communicator->rank_map.pids);
    communicator->started = true;
    if (communicator_open(communicator, form, err)) {
        communicator->rank_map.shm.header->daemon = 0;
        return err->status;
    }
    /* It gets its coordinator as any communicator that has lost one does. */
    list_remove(&communicator->of_coord_conn);
    communicator->coord_conn = NULL;
    takeover_begin(communicator);
    return COLL_OK;
}

/* Takes *fd, unless memory runs out. */
static struct reattachment *reattachment_new(struct membership *first,
                                             struct coord_conn *coord_conn, int *fd,
                                             struct error *err)
{
    const Colld__Peer__Form *form = form_for(first);
    CLEANUP(free_pointer)
    struct reattachment *reattachment = calloc(1, sizeof *reattachment + first->size);
    struct communicator *communicator =
        reattachment ? communicator_new(coord_conn, random_id(), form) : NULL;
    *err = out_of_memory;
    if (!communicator)
        return NULL;
    fstat(*fd, &reattachment->file);
    communicator->shm_fd = *fd;
    *fd = -1;
    communicator_label(communicator, first);
    memset(reattachment->awaited, true, first->size);
    reattachment->communicator = communicator;
    communicator->reattachment = reattachment;
    if (communicator_rebuild(communicator, form, err)) {
        communicator_free(communicator);
        return NULL;
    }
    list_append(&reattachments, &reattachment->node);
    uv_timer_init(&service.loop, &reattachment->timer);
    uv_timer_start(&reattachment->timer, on_review, REVIEW_MS, REVIEW_MS);
    reattachment = NULL;
    return communicator->reattachment;
}

/* --- Each that comes --- */

static struct reattachment *reattachment_find(int fd, uid_t user)
{
    struct stat file;
    if (fstat(fd, &file))
        return NULL;
    list_for_each(struct reattachment, reattachment, &reattachments, node)
        if (reattachment->file.st_dev == file.st_dev && reattachment->file.st_ino == file.st_ino &&
            reattachment->communicator->user == user)
            return reattachment;
    return NULL;
}

/* The last daemon may have left its poison half done. Its regions are gone, so the rank must. */
static void member_return_poison(const struct shm *shm, uint32_t member)
{
    for (uint32_t sync_point = 0, used = shm_sync_points_used(shm, member); sync_point < used;
         sync_point++)
        atomic_compare_exchange_strong(&shm_poison_request(shm, member, sync_point)->state,
                                       &(uint32_t){POISON_BY_DAEMON}, POISON_REFUSED);
}

static void reattachment_admit(struct reattachment *reattachment, struct membership *membership)
{
    struct communicator *communicator = reattachment->communicator;
    struct rank_map *rank_map = &communicator->rank_map;
    uint32_t member = membership->rank, standing = rank_map->shm.rank_blocks[member].standing;
    reattachment->awaited[member] = false;
    communicator->memberships[member] = membership;
    membership_bind(membership, communicator, member);
    membership->is_derived = standing & STANDING_DERIVED;
    if (standing & STANDING_MOVED)
        shrink_client_note_move(communicator->shrink_client, member);
    member_return_poison(&rank_map->shm, member);
    communicator_inherit_failure(communicator);
    rank_map->owners[member] = membership->session->id;
    Colld__Joined joined = COLLD__JOINED__INIT;
    membership_accept(membership, &joined, (int[]){rank_map->doorbell, -1, -1});
    reattachment_review(reattachment);
}

void reattach_start(struct membership *membership, struct coord_conn *coord_conn)
{
    struct error err;
    struct session *session = membership->session;
    CLEANUP(close_fd) int fd = framed_socket_take_fd(session->connection);
    struct reattachment *reattachment = NULL;
    if (!host_check_file(fd, shm_bytes(membership->size, membership->size), &err) &&
        !(reattachment = reattachment_find(fd, session->user)))
        reattachment = reattachment_new(membership, coord_conn, &fd, &err);
    if (!reattachment)
        membership_refuse(membership, &err);
    else if (membership->size != reattachment->communicator->rank_map.shm.members ||
             !reattachment->awaited[membership->rank])
        membership_refuse(
            membership,
            &(struct error){COLL_ERR_INVALID, "its other ranks have gone on without this one"});
    else
        reattachment_admit(reattachment, membership);
}
