#include "cli/ctl/doctor/snapshot_index.h"

#include "proto/limits.h"

#include <string.h>

struct comm_view *snapshot_index_find(const struct snapshot_index *index, const char *id)
{
    const json_t *number = json_object_get(index->comm_indices, id);
    return number ? &index->comms[json_integer_value(number)] : NULL;
}

uint32_t *global_ranks_read(const json_t *object, uint32_t size)
{
    const json_t *given = json_object_get(object, "global_ranks");
    uint32_t *global_ranks = calloc_or_exit(size, sizeof *global_ranks);
    for (uint32_t rank = 0; rank < size; rank++)
        global_ranks[rank] = rank < json_array_size(given) ? number_at(given, rank) : rank;
    return global_ranks;
}

static struct comm_view *snapshot_index_add(struct snapshot_index *index, const json_t *snapshot)
{
    const char *id = text_at(snapshot, "id");
    struct comm_view *comm = snapshot_index_find(index, id);
    if (!comm) {
        json_object_set_new(index->comm_indices, id, json_integer((json_int_t)index->comm_count));
        comm = &index->comms[index->comm_count++];
        *comm = (struct comm_view){
            .id = id,
            .name = title_of(snapshot),
            .snapshot = snapshot,
            .size = (uint32_t)min_u64((uint64_t)count_at(snapshot, "size"), MAX_RANKS)};
        comm->ranks = calloc_or_exit(comm->size, sizeof *comm->ranks);
    }
    if (!comm->global_ranks || is_set_at(snapshot, "global_ranks")) {
        free(comm->global_ranks);
        comm->global_ranks = global_ranks_read(snapshot, comm->size);
    }
    if (!comm->error && is_set_at(snapshot, "error"))
        comm->error = text_at(snapshot, "error");
    return comm;
}

static struct rank_view *comm_view_rank(const struct comm_view *comm, const json_t *entry)
{
    uint64_t rank = (uint64_t)count_at(entry, "rank");
    return comm && rank < comm->size ? &comm->ranks[rank] : NULL;
}

/* A daemon that cannot see a client's pid has 0 for it, and then the client's number stands in. */
static size_t process_number(json_t *processes, const json_t *snapshot, const json_t *entry)
{
    char key[128];
    long long pid = count_at(entry, "pid");
    snprintf(key, sizeof key, "%.64s %lld", text_at(snapshot, "daemon"),
             pid ? pid : -count_at(entry, "client"));
    if (!json_object_get(processes, key))
        json_object_set_new(processes, key, json_integer((json_int_t)json_object_size(processes)));
    return (size_t)count_at(processes, key);
}

void snapshot_index_init(struct snapshot_index *index, const json_t *before, const json_t *now)
{
    const json_t *snapshots = json_object_get(now, "charts"), *snapshot, *entry;
    *index = (struct snapshot_index){
        .comms = calloc_or_exit(json_array_size(snapshots), sizeof *index->comms),
        .comm_indices = json_object()};
    json_auto_t *processes = json_object();
    size_t i, j;
    json_array_foreach(snapshots, i, snapshot) {
        const struct comm_view *comm = snapshot_index_add(index, snapshot);
        json_array_foreach(json_object_get(snapshot, "ranks"), j, entry) {
            struct rank_view *view = comm_view_rank(comm, entry);
            if (!view)
                continue;
            *view = (struct rank_view){entry, NULL, snapshot,
                                       process_number(processes, snapshot, entry)};
            comm->global_ranks[view - comm->ranks] = (uint32_t)global_rank_of(entry);
        }
    }
    index->process_count = json_object_size(processes);
    json_array_foreach(json_object_get(before, "charts"), i, snapshot) {
        const struct comm_view *comm = snapshot_index_find(index, text_at(snapshot, "id"));
        json_array_foreach(json_object_get(snapshot, "ranks"), j, entry) {
            struct rank_view *view = comm_view_rank(comm, entry);
            if (view)
                view->before = entry;
        }
    }
}

void snapshot_index_clear(struct snapshot_index *index)
{
    for (size_t i = 0; i < index->comm_count; i++) {
        free(index->comms[i].ranks);
        free(index->comms[i].global_ranks);
    }
    free(index->comms);
    json_decref(index->comm_indices);
}

bool rank_view_is_stopped(const struct rank_view *view)
{
    const char *state = text_at(view->now, "process");
    return !strcmp(state, "stopped") ||
           (!strcmp(state, "traced") && !strcmp(text_at(view->before, "process"), state));
}

const json_t *entry_last_call(const json_t *entry)
{
    const json_t *calls = json_object_get(entry, "calls");
    return json_array_get(calls, json_array_size(calls) - 1);
}
