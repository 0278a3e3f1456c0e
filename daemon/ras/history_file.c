#include "daemon/ras/history_file.h"

#include "daemon/core/state_folder.h"
#include "proto/history.pb-c.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>

#define FORMAT 1
#define PREFIX "history-"
#define NAME_SIZE 64
#define MOST_FILE_BYTES (16 * MIB)

static uint64_t unix_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / MILLISECOND;
}

static const char *file_name(char name[NAME_SIZE], uint64_t daemon, uint64_t communicator)
{
    snprintf(name, NAME_SIZE, PREFIX "%016" PRIx64 "-%016" PRIx64, daemon, communicator);
    return name;
}

/* --- Writing --- */

static void call_pack(Colld__History__Call *stored, const struct snapshot_call *call)
{
    const struct call_record *record = &call->record;
    bool transfer = record->op_queue != COLLECTIVE_OP_QUEUE;
    colld__history__call__init(stored);
    stored->collective = (char *)signature_traits(&record->signature)->name;
    stored->number = record->seq + record->signature.refused;
    stored->count = record->signature.count;
    stored->dtype = record->signature.dtype;
    stored->op = record->signature.op;
    stored->root = record->signature.root;
    stored->receives = transfer && op_queue_receives(record->op_queue);
    stored->sends = transfer && !stored->receives;
    stored->peer = transfer ? op_queue_peer(record->op_queue) : 0;
    stored->global_peer = call->global_peer;
    stored->lane = (char *)lane_name(record->lane);
    stored->finished = call->finished;
}

struct stored_rank {
    Colld__History__Rank rank;
    Colld__History__Call calls[SHM_RECORDER_CALLS], *pointers[SHM_RECORDER_CALLS];
};

static Colld__History__Rank *rank_pack(struct stored_rank *room, const struct snapshot_rank *rank)
{
    Colld__History__Rank *stored = &room->rank;
    colld__history__rank__init(stored);
    stored->rank = rank->rank;
    stored->global_rank = rank->global_rank;
    stored->pid = rank->pid;
    stored->left = rank->left;
    stored->died = rank->died;
    stored->n_calls = rank->count;
    stored->calls = room->pointers;
    for (uint32_t i = 0; i < rank->count; i++)
        call_pack(room->pointers[i] = &room->calls[i], &rank->calls[i]);
    return stored;
}

bool history_file_pack(struct history_file *file, const struct snapshot *snapshot)
{
    Colld__History__Rank *ranks[MAX_LOCAL_RANKS];
    CLEANUP(free_pointer) struct stored_rank *room = malloc(snapshot->members * sizeof *room);
    if (!room)
        return false;
    Colld__History__Snapshot stored = COLLD__HISTORY__SNAPSHOT__INIT;
    stored.format = FORMAT;
    stored.id = snapshot->id;
    stored.daemon = snapshot->daemon;
    stored.ended_unix_ms = unix_ms() - (clock_now() - snapshot->ended) / MILLISECOND;
    stored.user = snapshot->user;
    stored.name = (char *)snapshot->name;
    stored.description = (char *)snapshot->labels.description;
    stored.job = (char *)snapshot->labels.job;
    stored.size = snapshot->size;
    stored.nodes = snapshot->node_count;
    stored.status = snapshot->err.status;
    stored.error = (char *)snapshot->err.text;
    stored.ranks = ranks;
    for (; stored.n_ranks < snapshot->members; stored.n_ranks++)
        ranks[stored.n_ranks] = rank_pack(&room[stored.n_ranks], &snapshot->ranks[stored.n_ranks]);
    size_t size = colld__history__snapshot__get_packed_size(&stored);
    *file = (struct history_file){snapshot->daemon, snapshot->id, malloc(size), size};
    return file->bytes && colld__history__snapshot__pack(&stored, file->bytes);
}

coll_status history_file_write(const struct history_file *file, struct error *err)
{
    char name[NAME_SIZE], draft[NAME_SIZE + 8];
    snprintf(draft, sizeof draft, "%s.new", file_name(name, file->daemon, file->communicator));
    CLEANUP(close_fd) int folder = state_folder_open(STATE_LASTING, file->bytes, err);
    if (!file->bytes && folder >= 0)
        unlinkat(folder, name, 0);
    if (!file->bytes || folder < 0)
        return file->bytes ? err->status : COLL_OK;
    CLEANUP(close_fd)
    int fd = openat(folder, draft, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (fd >= 0)
        errno = ENOSPC;
    if (fd >= 0 && write(fd, file->bytes, file->size) == (ssize_t)file->size &&
        !renameat(folder, draft, folder, name))
        return COLL_OK;
    error_format(err, COLL_ERR_NO_MEMORY, "%s", strerrordesc_np(errno));
    unlinkat(folder, draft, 0);
    return err->status;
}

/* --- Reading --- */

/* Returns false for a collective that only a later release has. */
static bool call_unpack(struct snapshot_call *call, const Colld__History__Call *stored)
{
    struct call_record record = {.signature = {.count = stored->count,
                                               .root = stored->root,
                                               .dtype = (uint8_t)stored->dtype,
                                               .op = (uint8_t)stored->op},
                                 .seq = stored->number,
                                 .op_queue = stored->sends || stored->receives
                                                 ? op_queue_with(stored->peer, stored->receives)
                                                 : COLLECTIVE_OP_QUEUE};
    uint8_t *collective = &record.signature.collective;
    while (*collective < COLLECTIVE_COUNT &&
           strcmp(collective_traits[*collective].name, stored->collective) != 0)
        ++*collective;
    while (lane_name(record.lane) && strcmp(lane_name(record.lane), stored->lane) != 0)
        record.lane++;
    *call = (struct snapshot_call){record, stored->global_peer, stored->finished};
    return *collective < COLLECTIVE_COUNT;
}

static void ranks_unpack(struct snapshot *snapshot, const Colld__History__Snapshot *stored)
{
    struct snapshot_call *room = (void *)(snapshot->ranks + snapshot->members);
    for (uint32_t member = 0; member < snapshot->members; member++) {
        const Colld__History__Rank *rank = stored->ranks[member];
        snapshot->ranks[member] = (struct snapshot_rank){.rank = rank->rank,
                                                         .global_rank = rank->global_rank,
                                                         .pid = rank->pid,
                                                         .left = rank->left,
                                                         .died = rank->died,
                                                         .calls = room};
        snapshot->troubled |= rank->died;
        for (size_t i = 0; i < rank->n_calls; i++)
            room += call_unpack(room, rank->calls[i]);
        snapshot->ranks[member].count = (uint32_t)(room - snapshot->ranks[member].calls);
    }
}

static struct snapshot *snapshot_unpack(const Colld__History__Snapshot *stored)
{
    size_t calls = 0;
    for (size_t i = 0; i < stored->n_ranks; i++)
        calls += stored->ranks[i]->n_calls;
    struct snapshot *snapshot = snapshot_new((uint32_t)stored->n_ranks, calls);
    if (!snapshot)
        return NULL;
    uint64_t now = unix_ms(), age_ms = now - min_u64(stored->ended_unix_ms, now);
    /* After a reboot this wraps, and the difference from the clock is right all the same. */
    snapshot->ended = clock_now() - min_u64(age_ms, MAX_TIMEOUT_MS) * MILLISECOND;
    snapshot->id = stored->id;
    snapshot->daemon = stored->daemon;
    snapshot->user = stored->user;
    snprintf(snapshot->name, sizeof snapshot->name, "%s", stored->name);
    snprintf(snapshot->labels.description, MAX_NAME_BYTES + 1, "%s", stored->description);
    snprintf(snapshot->labels.job, MAX_NAME_BYTES + 1, "%s", stored->job);
    snapshot->size = stored->size;
    snapshot->node_count = stored->nodes;
    snapshot->troubled = stored->status;
    error_format(&snapshot->err, (coll_status)stored->status, "%s", stored->error);
    ranks_unpack(snapshot, stored);
    return snapshot;
}

static Colld__History__Snapshot *file_parse(int fd, size_t size)
{
    CLEANUP(free_pointer) uint8_t *bytes = size && size <= MOST_FILE_BYTES ? malloc(size) : NULL;
    return bytes && read(fd, bytes, size) == (ssize_t)size
               ? colld__history__snapshot__unpack(NULL, size, bytes)
               : NULL;
}

static void file_read(int folder, const char *name, void *context)
{
    void (**take)(struct snapshot *) = context;
    struct stat file;
    char proper[NAME_SIZE];
    CLEANUP(close_fd) int fd = openat(folder, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0 || fstat(fd, &file))
        return;
    Colld__History__Snapshot *stored = file_parse(fd, (size_t)file.st_size);
    bool valid = stored && stored->format == FORMAT && stored->n_ranks &&
                 !strcmp(name, file_name(proper, stored->daemon, stored->id));
    struct snapshot *snapshot = valid ? snapshot_unpack(stored) : NULL;
    colld__history__snapshot__free_unpacked(stored, NULL);
    if (snapshot)
        (*take)(snapshot);
    else if (time(NULL) - file.st_mtime > (time_t)(HISTORY_KEPT_FOR / SECOND))
        unlinkat(folder, name, 0);
}

void history_files_read(uint64_t daemon, void (*take)(struct snapshot *snapshot))
{
    char prefix[NAME_SIZE] = PREFIX;
    if (daemon)
        snprintf(prefix, sizeof prefix, PREFIX "%016" PRIx64, daemon);
    state_folder_visit(STATE_LASTING, prefix, file_read, &take);
}
