#include "daemon/coordinator/waiting.h"

#include "base/text.h"

static struct list all_rendezvous = {&all_rendezvous, &all_rendezvous};

struct list *rendezvous_all(void)
{
    return &all_rendezvous;
}

void rendezvous_place(struct rendezvous *rendezvous, uint32_t rank, struct joiner arrival)
{
    struct joiner *joiner = &rendezvous->joiners[rank];
    *joiner = arrival;
    joiner->rendezvous = rendezvous;
    list_append(&arrival.node_conn->joiners, &joiner->of_node_conn);
    arrival.node_conn->joiner_count++;
    rendezvous->arrived++;
}

void joiner_remove(struct joiner *joiner, const struct error *err)
{
    if (err)
        node_conn_refuse(joiner->node_conn, joiner->join_id, err);
    joiner->node_conn->joiner_count--;
    list_remove(&joiner->of_node_conn);
    joiner->node_conn = NULL;
    joiner->rendezvous->arrived--;
}

void rendezvous_empty(struct rendezvous *rendezvous, const struct error *err)
{
    if (err && rendezvous->failure.status)
        err = &rendezvous->failure;
    for (uint32_t rank = 0; rank < rendezvous->size; rank++)
        if (rendezvous->joiners[rank].node_conn)
            joiner_remove(&rendezvous->joiners[rank], err);
}

static void on_closed(uv_handle_t *handle)
{
    free(CONTAINER_OF(handle, struct rendezvous, timer));
}

void rendezvous_free(struct rendezvous *rendezvous, const struct error *err)
{
    rendezvous_empty(rendezvous, err);
    free(rendezvous->global_ranks);
    free(rendezvous->repair);
    charge_refund(&rendezvous->charge);
    list_remove(&rendezvous->node);
    uv_close((uv_handle_t *)&rendezvous->timer, on_closed);
}

struct rendezvous *rendezvous_new(const struct rendezvous_key *key,
                                  const Colld__Peer__JoinRequest *request)
{
    struct rendezvous *rendezvous =
        calloc(1, sizeof *rendezvous + request->size * sizeof *rendezvous->joiners);
    if (!rendezvous ||
        charge_take(&rendezvous->charge, account_of(key->user), QUOTA_AWAITED_RANKS, request->size,
                    &(struct error){0}) ||
        (request->repair && !(rendezvous->repair = repair_new(request)))) {
        if (rendezvous)
            charge_refund(&rendezvous->charge);
        free(rendezvous);
        return NULL;
    }
    uv_timer_init(&service.loop, &rendezvous->timer);
    rendezvous->key = *key;
    text_escape(rendezvous->shown, sizeof rendezvous->shown,
                *request->description ? request->description : request->name);
    rendezvous->size = request->size;
    rendezvous->flags = request->flags;
    rendezvous->spare = request->spare;
    rendezvous->vacancies = request->repair ? 0 : request->vacancies;
    rendezvous->first_rank = request->rank;
    rendezvous->part_of = request->part_of;
    list_append(&all_rendezvous, &rendezvous->node);
    return rendezvous;
}
