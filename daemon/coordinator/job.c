#include "daemon/coordinator/job.h"

#define REMEMBERED_COMMUNICATORS 4096
#define REMEMBERED_PROCESSES (1024 * 1024)

/* A ring, since a process may have left its last communicator long before it joins the next. */
static struct lineage {
    uint64_t communicator;
    struct job_identity job;
} lineages[REMEMBERED_COMMUNICATORS];
static uint64_t lineage_count;

struct whole_job {
    struct list node;
    uint64_t id;
    struct roster *roster;
    uint32_t unanswered; /* questions of the roll call */
    uint64_t answers_due;
};

static struct list whole_jobs = {&whole_jobs, &whole_jobs}; /* the oldest first */
static uint64_t whole_job_count, process_count;

static const struct lineage *lineage_find(uint64_t communicator)
{
    uint64_t kept = communicator ? min_u64(lineage_count, ARRAY_SIZE(lineages)) : 0;
    for (uint64_t age = 1; age <= kept; age++) {
        const struct lineage *lineage = &lineages[(lineage_count - age) % ARRAY_SIZE(lineages)];
        if (lineage->communicator == communicator)
            return lineage;
    }
    return NULL;
}

struct job_identity job_of(const Colld__Peer__JoinRequest *request)
{
    const struct lineage *lineage = lineage_find(request->together);
    if (!lineage) /* In doubt ranks stay apart: a time-out is better than a mixed sum. */
        return (struct job_identity){request->together, request->size};
    /* What is too small to fill this communicator was only a part of the job. */
    return lineage->job.size < request->size ? (struct job_identity){0} : lineage->job;
}

static struct whole_job *whole_job_find(uint64_t id)
{
    list_for_each(struct whole_job, whole, &whole_jobs, node)
        if (whole->id == id)
            return whole;
    return NULL;
}

static void whole_job_free(struct whole_job *whole)
{
    if (!whole)
        return;
    whole_job_count--;
    process_count -= whole->roster->size;
    list_remove(&whole->node);
    free(whole->roster);
    free(whole);
}

static void whole_job_add(uint64_t id, const struct joiner *joiners, uint32_t size)
{
    whole_job_free(whole_job_find(id));
    while (whole_job_count >= REMEMBERED_COMMUNICATORS ||
           process_count + size > REMEMBERED_PROCESSES)
        whole_job_free(list_first(&whole_jobs, struct whole_job, node));
    struct whole_job *whole = calloc(1, sizeof *whole);
    if (!whole || !(whole->roster = roster_new(joiners, size))) {
        free(whole);
        return;
    }
    whole->id = id;
    whole_job_count++;
    process_count += size;
    list_append(&whole_jobs, &whole->node);
}

/* Named after its processes, so that first joins made by several threads at once give one job. */
static struct job_identity job_new(uint64_t communicator, const struct joiner *joiners,
                                   uint32_t size)
{
    struct job_identity job = {.size = size};
    for (uint32_t rank = 0; rank < size; rank++) {
        const struct joiner *joiner = &joiners[rank];
        /* A daemon sees no pid for a process outside its namespace. */
        job.id +=
            hash_mix(joiner->node_conn->conn.daemon, joiner->pid ? joiner->pid : communicator);
    }
    return job;
}

void job_note(struct job_identity job, uint64_t communicator, const struct joiner *joiners,
              uint32_t size)
{
    job = job.id ? job : job_new(communicator, joiners, size);
    lineages[lineage_count++ % ARRAY_SIZE(lineages)] = (struct lineage){communicator, job};
    if (size == job.size)
        whole_job_add(job.id, joiners, size);
}

const struct roster *job_roster(struct job_identity job)
{
    const struct whole_job *whole = job.id ? whole_job_find(job.id) : NULL;
    return whole ? whole->roster : NULL;
}

void job_open(struct job_identity job)
{
    whole_job_free(whole_job_find(job.id));
}

void job_open_by_communicator(uint64_t communicator)
{
    const struct lineage *lineage = lineage_find(communicator);
    if (lineage)
        job_open(lineage->job);
}

/* Asks one daemon about its ranks from *rank on, and steps past them. False if it is lost. */
static bool whole_job_ask(struct whole_job *whole, uint32_t *rank)
{
    const struct roster *roster = whole->roster;
    uint64_t daemon = roster->holders[*rank].daemon;
    uint32_t pids[MAX_LOCAL_RANKS];
    Colld__Peer__RollCall question = COLLD__PEER__ROLL_CALL__INIT;
    question.job = whole->id;
    question.pids = pids;
    while (*rank < roster->size && roster->holders[*rank].daemon == daemon &&
           question.n_pids < ARRAY_SIZE(pids))
        pids[question.n_pids++] = roster->holders[(*rank)++].pid;
    struct node_conn *node_conn = node_conn_find(daemon);
    if (node_conn)
        control_conn_send(&node_conn->conn, 0, PEER_BODY(ROLL_CALL), &question);
    whole->unanswered++;
    return node_conn;
}

void job_call_roll(struct job_identity job)
{
    struct whole_job *whole = whole_job_find(job.id);
    if (!whole)
        return;
    bool reached = !whole->unanswered || uv_now(&service.loop) < whole->answers_due;
    if (!whole->unanswered) {
        whole->answers_due = uv_now(&service.loop) + service.config.peer_timeout;
        for (uint32_t rank = 0; reached && rank < whole->roster->size;)
            reached = whole_job_ask(whole, &rank);
    }
    if (!reached)
        whole_job_free(whole);
}

void job_take_roll(const Colld__Peer__RollCall *answer)
{
    struct whole_job *whole = whole_job_find(answer->job);
    if (!whole || !whole->unanswered)
        return;
    whole->unanswered--;
    if (answer->ended)
        whole_job_free(whole);
}
