#include "daemon/ras/history.h"

#define KEPT_FOR (3600 * SECOND)
#define MOST_SNAPSHOTS 4096
#define MOST_BYTES (32 * MIB)

/*
 * Each user has one share for communicators that ended in trouble and one for the others, so that
 * neither another user nor a loop of short jobs pushes out the snapshots of a failure.
 */
#define SHARE_BYTES (4 * MIB)
#define TROUBLED_PER_USER 256
#define UNTROUBLED_PER_USER 16

static struct list snapshots = {&snapshots, &snapshots};
static size_t snapshot_count, snapshot_bytes;

static void history_drop(struct snapshot *snapshot)
{
    snapshot_count--;
    snapshot_bytes -= snapshot->bytes;
    list_remove(&snapshot->node);
    free(snapshot);
}

/* Snapshots expire when they are looked at, because a timer would wake an idle daemon. */
const struct list *history_snapshots(void)
{
    uint64_t now = clock_now();
    list_for_each(struct snapshot, snapshot, &snapshots, node) {
        if (now - snapshot->ended < KEPT_FOR && snapshot_count <= MOST_SNAPSHOTS &&
            snapshot_bytes <= MOST_BYTES)
            break;
        history_drop(snapshot);
    }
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

void history_add(const struct communicator *communicator)
{
    struct snapshot *snapshot = snapshot_take(communicator, SHM_RECORDER_CALLS);
    if (!snapshot)
        return;
    snapshot->ended = clock_now();
    list_append(&snapshots, &snapshot->node);
    snapshot_count++;
    snapshot_bytes += snapshot->bytes;
    history_trim(snapshot->user, snapshot->troubled);
    history_snapshots();
}

void history_clear(void)
{
    list_for_each(struct snapshot, snapshot, &snapshots, node)
        history_drop(snapshot);
}
