#include "daemon/ras/history.h"

#include "daemon/core/log.h"
#include "daemon/ras/history_file.h"

#define MOST_SNAPSHOTS 4096
#define MOST_BYTES (32 * MIB)

/*
 * Each user has one share for communicators that ended in trouble and one for the others, so that
 * neither another user nor a loop of short jobs pushes out the snapshots of a failure.
 */
#define SHARE_BYTES (4 * MIB)
#define TROUBLED_PER_USER 256
#define UNTROUBLED_PER_USER 16

#define FILES_PER_BATCH 32

static struct list snapshots = {&snapshots, &snapshots};
static size_t snapshot_count, snapshot_bytes;

/* One batch at a time, so that a slow disk makes nothing pile up. */
static struct {
    uv_work_t work;
    struct history_file batch[FILES_PER_BATCH];
    size_t count;
    struct error err;
    bool has_failed, stores_all;
    struct list dropped; /* snapshots whose files are yet to be removed */
} writer = {.dropped = {&writer.dropped, &writer.dropped}};

static void writer_start(void);

static void writer_run(UNUSED uv_work_t *work)
{
    struct error err;
    for (size_t i = 0; i < writer.count; i++) {
        if (history_file_write(&writer.batch[i], &err))
            writer.err = err;
        free(writer.batch[i].bytes);
    }
}

static void writer_done(UNUSED uv_work_t *work, UNUSED int status)
{
    if (writer.err.status && !writer.has_failed)
        log_line(LOG_WARNING, "cannot store the history: %s", writer.err.text);
    writer.has_failed = writer.err.status;
    writer.err.status = COLL_OK;
    writer.count = 0;
    writer_start();
}

static void writer_start(void)
{
    if (writer.count)
        return;
    list_for_each(struct snapshot, snapshot, &writer.dropped, node) {
        if (writer.count == FILES_PER_BATCH)
            break;
        writer.batch[writer.count++] =
            (struct history_file){snapshot->daemon, snapshot->id, NULL, 0};
        list_remove(&snapshot->node);
        free(snapshot);
    }
    list_for_each(struct snapshot, snapshot, &snapshots, node) {
        if (writer.count < FILES_PER_BATCH && !snapshot->is_stored &&
            (snapshot->troubled || writer.stores_all) &&
            history_file_pack(&writer.batch[writer.count], snapshot)) {
            snapshot->is_stored = snapshot->has_file = true;
            writer.count++;
        }
    }
    if (writer.count)
        uv_queue_work(&service.loop, &writer.work, writer_run, writer_done);
}

static void history_drop(struct snapshot *snapshot)
{
    snapshot_count--;
    snapshot_bytes -= snapshot->bytes;
    list_remove(&snapshot->node);
    if (snapshot->has_file)
        list_append(&writer.dropped, &snapshot->node);
    else
        free(snapshot);
}

/* Snapshots expire when they are looked at, because a timer would wake an idle daemon. */
const struct list *history_snapshots(void)
{
    uint64_t now = clock_now();
    list_for_each(struct snapshot, snapshot, &snapshots, node) {
        if (now - snapshot->ended < HISTORY_KEPT_FOR && snapshot_count <= MOST_SNAPSHOTS &&
            snapshot_bytes <= MOST_BYTES)
            break;
        history_drop(snapshot);
    }
    writer_start();
    return &snapshots;
}

static void history_trim(uid_t user, bool troubled)
{
    size_t count = 0, bytes = 0, most = troubled ? TROUBLED_PER_USER : UNTROUBLED_PER_USER;
    for (struct list *node = snapshots.previous; node != &snapshots;) {
        struct snapshot *snapshot = CONTAINER_OF(node, struct snapshot, node);
        node = node->previous;
        if (snapshot->user != user || snapshot->troubled != troubled)
            continue;
        bytes += snapshot->bytes;
        if (++count > most || bytes > SHARE_BYTES)
            history_drop(snapshot);
    }
}

/* It takes the place of an earlier snapshot of its communicator. */
static void history_insert(struct snapshot *snapshot)
{
    uint64_t now = clock_now();
    struct list *later = &snapshots;
    list_for_each(struct snapshot, other, &snapshots, node) {
        if (other->id == snapshot->id && other->daemon == snapshot->daemon) {
            snapshot->has_file |= other->has_file;
            other->has_file = false;
            history_drop(other);
        } else if (later == &snapshots && now - other->ended < now - snapshot->ended) {
            later = &other->node;
        }
    }
    list_append(later, &snapshot->node);
    snapshot_count++;
    snapshot_bytes += snapshot->bytes;
    history_trim(snapshot->user, snapshot->troubled);
}

static void history_insert_stored(struct snapshot *snapshot)
{
    snapshot->is_stored = snapshot->has_file = true;
    history_insert(snapshot);
}

void history_load(uint64_t daemon)
{
    history_files_read(daemon, history_insert_stored);
    history_snapshots();
}

static void history_record(const struct communicator *communicator, bool provisional)
{
    struct snapshot *snapshot = snapshot_take(communicator, SHM_RECORDER_CALLS);
    if (!snapshot)
        return;
    snapshot->ended = clock_now();
    snapshot->provisional = provisional;
    history_insert(snapshot);
    history_snapshots();
}

void history_note_failure(const struct communicator *communicator)
{
    history_record(communicator, true);
}

void history_add(const struct communicator *communicator)
{
    history_record(communicator, false);
}

void history_store_all(void)
{
    writer.stores_all = true;
    writer_start();
}

bool history_is_writing(void)
{
    return writer.count;
}

void history_clear(void)
{
    list_for_each(struct snapshot, snapshot, &snapshots, node) {
        snapshot->has_file = false;
        history_drop(snapshot);
    }
}
