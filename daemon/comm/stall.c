#include "daemon/comm/stall.h"

#include "base/process.h"
#include "base/text.h"
#include "daemon/core/log.h"

#define LATEST_WARNING_MS 30000
#define WARNING_FRACTION 4 /* of the communicator's time-out */
#define LOOK_INTERVAL (100 * MILLISECOND)

/* Appends "rank 2 (node a, pid 7) is stopped", if it is. */
static bool describe_stopped(const struct rank_map *rank_map, uint32_t rank, char *text,
                             size_t size)
{
    const char *state = process_state(rank_map->pids[rank]);
    if (!state || (strcmp(state, "stopped") != 0 && strcmp(state, "traced") != 0))
        return false;
    rank_map_describe(rank_map, rank, text, size);
    text_append(text, size, " is stopped");
    return true;
}

/* Appends "rank 2 (node a, pid 7) last made allreduce #11 on "train"". */
static void describe_last_call(const struct rank_map *rank_map, uint32_t member, char *text,
                               size_t size)
{
    struct call_record record;
    if (describe_stopped(rank_map, rank_map_rank(rank_map, member), text, size))
        text_append(text, size, ", and");
    else
        rank_map_describe(rank_map, rank_map_rank(rank_map, member), text, size);
    if (shm_find_call(&rank_map->shm, member, ANY_OP_QUEUE, ANY_SEQ, &record)) {
        text_append(text, size, " last made ");
        rank_map_describe_call(rank_map, &record, text, size);
    } else {
        text_append(text, size, " has made no call");
    }
}

void stall_answer_straggler_query(struct communicator *communicator,
                                  const Colld__Peer__StragglerQuery *query)
{
    const struct rank_map *rank_map = &communicator->rank_map;
    uint32_t ranks[MAX_LOCAL_RANKS];
    char first[ERROR_TEXT_SIZE] = "", stopped[ERROR_TEXT_SIZE] = "";
    Colld__Peer__Absent absent = COLLD__PEER__ABSENT__INIT;
    for (uint32_t member = 0; member < rank_map->shm.members; member++) {
        uint32_t rank = rank_map_rank(rank_map, member);
        if (query->op_queue >= op_queue_count(rank_map->placement.size) ||
            (query->op_queue != COLLECTIVE_OP_QUEUE && rank != query->rank))
            continue;
        if (shm_seq_started(&rank_map->shm, member, query->op_queue) >= query->seq) {
            if (!*stopped)
                describe_stopped(rank_map, rank, stopped, sizeof stopped);
            continue;
        }
        if (!absent.n_ranks)
            describe_last_call(rank_map, member, first, sizeof first);
        ranks[absent.n_ranks++] = rank;
    }
    absent.ranks = ranks;
    absent.first = first;
    absent.stopped = stopped;
    absent.number = query->number;
    communicator_tell(communicator, PEER_BODY(ABSENT), &absent);
}

static void stall_report(struct communicator *communicator, uint32_t member, uint32_t op_queue,
                         uint64_t waited_ms, bool warning)
{
    const struct rank_map *rank_map = &communicator->rank_map;
    uint64_t seq = shm_seq_awaited(&rank_map->shm, member, op_queue);
    seq = seq ? seq : shm_seq_started(&rank_map->shm, member, op_queue);
    char text[ERROR_TEXT_SIZE] = "";
    struct call_record record = {.seq = seq, .op_queue = op_queue};
    if (op_queue != COLLECTIVE_OP_QUEUE)
        text_append(text, sizeof text, "%s's ",
                    RANK_NAME(rank_map->global_ranks, rank_map_rank(rank_map, member)));
    if (op_queue != COLLECTIVE_OP_QUEUE ||
        shm_find_call(&rank_map->shm, member, op_queue, seq, &record))
        rank_map_describe_call(rank_map, &record, text, sizeof text);
    else
        text_append(text, sizeof text, "a collective on \"%s\"", rank_map->name);
    text_append(text, sizeof text, " %s %llu ms", warning ? "has stalled for" : "timed out after",
                (unsigned long long)waited_ms);

    Colld__Peer__Stalled stalled = COLLD__PEER__STALLED__INIT;
    stalled.seq = seq;
    stalled.text = text;
    stalled.warning = warning;
    if (op_queue != COLLECTIVE_OP_QUEUE) {
        stalled.rank = op_queue_peer(op_queue);
        stalled.op_queue = op_queue_opposite(op_queue, rank_map_rank(rank_map, member));
    }
    communicator_tell(communicator, PEER_BODY(STALLED), &stalled);
}

void stall_time_out(struct communicator *communicator, uint32_t member, uint32_t op_queue,
                    uint64_t timeout_ms)
{
    bool valid = op_queue < op_queue_count(communicator->rank_map.placement.size);
    communicator->takeover.timeout = (struct call_timeout){member, op_queue, timeout_ms};
    stall_report(communicator, member, valid ? op_queue : COLLECTIVE_OP_QUEUE, timeout_ms, false);
}

/* A collective if there is one; else the call already noted, or the latest transfer under way. */
static uint32_t membership_waiting_op_queue(const struct membership *membership)
{
    const struct shm *shm = &membership->communicator->rank_map.shm;
    const struct member_notes *notes = &membership->notes;
    uint32_t member = membership->member;
    if (shm_seq_under_way(shm, member, COLLECTIVE_OP_QUEUE))
        return COLLECTIVE_OP_QUEUE;
    if (notes->seq && shm_seq_awaited(shm, member, notes->op_queue) == notes->seq)
        return notes->op_queue;
    struct call_record records[SHM_RECORDER_CALLS];
    for (uint32_t i = 0, count = shm_last_calls(shm, member, records); i < count; i++)
        if (shm_seq_under_way(shm, member, records[i].op_queue))
            return records[i].op_queue;
    return COLLECTIVE_OP_QUEUE;
}

/* Returns true at most once for each wait, so that it is logged once. */
static bool membership_is_overdue(struct membership *membership, uint64_t waited_ms)
{
    if (membership->notes.logged || !waited_ms ||
        waited_ms < min_u64(membership->timeout_ms / WARNING_FRACTION, LATEST_WARNING_MS))
        return false;
    membership->notes.logged = true;
    return true;
}

/* A spare may wait for as long as it likes. */
static void membership_look_at_join(struct membership *membership, uint64_t now)
{
    struct member_notes *notes = &membership->notes;
    notes->since = notes->since ? notes->since : now;
    uint64_t waited_ms = (now - notes->since) / MILLISECOND;
    if (!membership->join.spare && membership_is_overdue(membership, waited_ms))
        log_for(membership->session->user, LOG_WARNING,
                "%s \"%s\" has stalled for %llu ms on %s: see `colld-ctl doctor`",
                membership->shrink.from ? "shrink of" : "join", membership_title(membership),
                (unsigned long long)waited_ms,
                RANK_NAME(membership->labels.global_ranks, membership->rank));
}

static void membership_look(struct membership *membership, uint64_t now)
{
    struct member_notes *notes = &membership->notes;
    struct communicator *communicator = membership->communicator;
    uint32_t op_queue = membership_waiting_op_queue(membership);
    uint64_t seq = shm_seq_awaited(&communicator->rank_map.shm, membership->member, op_queue);
    if (op_queue != notes->op_queue || seq != notes->seq) {
        notes->op_queue = op_queue;
        notes->seq = seq;
        notes->since = now;
        notes->logged = false;
    }
    uint64_t waited_ms = (now - notes->since) / MILLISECOND;
    if (seq && membership_is_overdue(membership, waited_ms))
        stall_report(communicator, membership->member, op_queue, waited_ms, true);
}

void stall_heartbeat(struct session *session, uint64_t rpc_id, UNUSED const char *argument)
{
    uint64_t now = clock_now();
    list_for_each(struct membership, membership, &session->memberships, of_session) {
        if (now - membership->notes.looked < LOOK_INTERVAL)
            continue;
        membership->notes.looked = now;
        if (!membership->joined)
            membership_look_at_join(membership, now);
        else if (!membership->communicator->err.status)
            membership_look(membership, now);
    }
    session_reply_json(session, rpc_id, json_object());
}
