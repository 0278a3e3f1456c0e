/*
 * The engine's own state.
 *
 * A request becomes a *call*, which waits in a *chair*: the daemon's side of one member's seat. The
 * chairs that take part in the same calls form a *track*. When each of a track's chairs has
 * admitted a call, they become one *operation*.
 */
#pragma once

#include "base/mailbox.h"
#include "daemon/device/device.h"
#include "daemon/engine/engine.h"
#include "daemon/engine/engine_comm.h"
#include "proto/stats.h"

struct call {
    struct request request;
    struct member *member;
    struct gate *gate;
    struct shape shapes[SIDE_COUNT];
    struct region *regions[SIDE_COUNT];
    uint64_t turn, deadline, factor; /* set when it is admitted */
    struct watch *watch;             /* of a persistent call, until it is forgotten */
    bool from_board;
    bool seated;               /* a chair has it, waiting or admitted */
    struct call *left, *right; /* in its chair's heap */
    struct list in_list;       /* of its watch, or of the spare calls */
    struct charge charge;
    struct message message;
    size_t extent_counts[SIDE_COUNT];
    struct extent extents[];
};

/* A gate that persistent calls arrive at. */
struct watch {
    struct list node;
    uint32_t gate;
    struct list calls;
    void *calls_by_id; /* a tsearch() tree */
    struct call *arrived;
};

struct chair {
    struct track *track;
    struct member *member;
    uint32_t number; /* the track, as this member knows it */
    struct seat *seat;
    struct post *posts;   /* NULL if no other member would read them */
    struct call *waiting; /* the first of a heap */
    struct call *current;
    struct timing timing; /* of current */
    bool draining;        /* current is done, but its stream still uses the member's rings */
};

struct track {
    struct team *team;
    struct list in_team, in_active;
    /* Within a track, ranks and nodes are numbered by its own placement. */
    const struct placement *placement;
    uint32_t self;
    bool is_pair;
    uint32_t pair[2]; /* the sender's and the receiver's rank in the team */
    uint64_t operations;
    struct operation *operation;
    uint32_t chair_count;
    struct chair chairs[];
};

/* How far a member's streams have been released since the team failed. */
struct release {
    enum { RELEASE_HELD, RELEASE_POISONING, RELEASE_DONE } stage;
    struct device_user user;
    struct region *region; /* of the poison order under way, or NULL */
    uint32_t gate, fills;
    bool refused;
};

struct member {
    struct team *team;
    uint32_t index, rank;
    struct desk *desk;
    uint32_t accepted;
    struct chair **chairs; /* [track number], filled on demand */
    struct list watches, spare_calls;
    struct watch **watch_at;   /* [gate], once there is one */
    _Atomic size_t call_bytes; /* what its calls cost the daemon */
    bool gone;
    _Atomic bool died; /* set by the control loop */
    bool timed_out;    /* the control loop's own */
    struct departure *departure;
    struct release release;
    struct message leave, departed;
};

struct team {
    const struct roster *roster;
    const struct board *board;
    const struct team_listener *listener;
    void *context;
    struct net_channel *channel;
    size_t crowd_eager_bytes; /* see run.crowds */
    struct list tracks, active_tracks;

    struct list in_awake;
    bool polling;      /* it awaits something that rings no doorbell */
    bool arriving;     /* replays still come in, so their order is not yet known */
    int64_t allowance; /* see device_user */
    uint64_t idle_for; /* the engine's sweeps since it last moved */

    struct departure **departures;      /* [rank], once there is one */
    const struct departure *first_gone; /* with the fewest collectives */
    const struct departure *dead;
    uint64_t fail_by;

    uint32_t uses[USE_COUNT];

    bool failed, stalled, closing;
    bool failure_is_local; /* every node reaches it by itself, when its own ranks are through */
    struct fault fault;
    struct {
        uint32_t member, track;
        uint64_t timeout_ms;
    } stall;

    /* The control loop's own. */
    bool failure_ordered;
    struct fault ordered_fault;

    /* Each is posted at most once, so none can fail for want of memory. */
    struct message open, fail, close, opened, has_failed, has_stalled, closed;

    uint32_t member_count;
    struct member members[];
};

/* engine.c */
bool engine_watch(struct team *team);
void engine_unwatch(struct team *team);
void engine_wake(struct team *team);

/* team.c */
enum progress { PROGRESS_NONE, PROGRESS_SOME, PROGRESS_CLOSED };
enum progress team_progress(struct team *team);
void team_fail(struct team *team, const struct fault *fault);
void team_fail_with(struct team *team, coll_status status, const char *format, ...) PRINTF_LIKE(3);
void team_stall(struct team *team, const struct call *call);

/* release.c */

/* Returns false if the board has halted: then nothing may touch a buffer. End the use either way.
 */
bool team_begin_use(struct team *team, enum daemon_use use);
void team_end_use(struct team *team, enum daemon_use use);

/* For a team that has failed. Returns false while it has work on a GPU. */
bool team_release_streams(struct team *team);

/* departure.c */
void member_depart(struct member *member);
void team_note_departure(struct team *team, struct departure *departure);
void team_check_dead(struct team *team);
void chair_check_departures(const struct chair *chair);

/* call.c; call_new() and call_decode() may run on any thread */
struct call *call_new(struct member *member, size_t extent_count, struct fault *fault);
struct call *call_decode(struct member *member, const Colld__Submit *submit, struct fault *fault);
coll_status call_check(struct call *call, struct fault *fault);
void call_free(struct call *call);
void call_destroy(struct call *call);
void call_describe(const struct call *call, char *text, size_t size);

/* intake.c */
void member_intake(struct member *member, struct call *call);
bool member_progress(struct member *member);
void member_forget(struct member *member, uint32_t gate);
void member_clear(struct member *member);

/* track.c */
void track_enqueue(struct call *call);
void track_note_meeting(struct track *track); /* every rank has arrived */
bool track_progress(struct track *track);
bool track_is_quiet(struct track *track);
void track_free(struct track *track);

static inline uint32_t track_team_rank(const struct track *track, uint32_t rank)
{
    return track->is_pair ? track->pair[rank] : rank;
}

/* A chair's rank within its track. */
static inline uint32_t track_rank(const struct track *track, uint32_t chair)
{
    return placement_ranks(track->placement, track->self)[chair];
}

/* operation.c */
struct operation *operation_start(struct track *track); /* NULL if it failed the team */
bool operation_advance(struct operation *operation);
bool operation_succeeded(const struct operation *operation);
bool operation_is_quiet(const struct operation *operation);
void operation_free(struct operation *operation);
void operations_clear(void);
