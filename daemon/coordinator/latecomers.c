#include "daemon/coordinator/latecomers.h"

#include "base/text.h"
#include "daemon/coordinator/shrink_agreement.h"
#include "daemon/coordinator/waiting.h"

/* Valid until the next call. */
static uint32_t *rendezvous_missing(const struct rendezvous *rendezvous, size_t *count)
{
    static uint32_t missing[MAX_RANKS];
    *count = 0;
    for (uint32_t rank = 0; rank < rendezvous->size; rank++)
        if (!rendezvous->joiners[rank].node_conn)
            missing[(*count)++] = rank;
    return missing;
}

void rendezvous_answer(struct node_conn *node_conn, const Colld__Peer__Question *question)
{
    Colld__Peer__Answer answer = COLLD__PEER__ANSWER__INIT;
    answer.id = question->id;
    answer.join_id = question->join_id;
    if (question->shrinks)
        answer.missing = shrink_agreement_awaited(node_conn, question->shrinks, &answer.n_missing);
    list_for_each(struct joiner, joiner, &node_conn->joiners, of_node_conn)
        if (joiner->join_id == question->join_id)
            answer.missing = rendezvous_missing(joiner->rendezvous, &answer.n_missing);
    control_conn_send(&node_conn->conn, 0, PEER_BODY(ANSWER), &answer);
}

static void repair_explain(const struct rendezvous *rendezvous, const char *missing,
                           uint64_t timeout_ms, struct error *err)
{
    const struct repair *repair = rendezvous->repair;
    error_format(err, COLL_ERR_TIMEOUT,
                 "repair of \"%s\" timed out after %llu ms: ", rendezvous->shown,
                 (unsigned long long)timeout_ms);
    if (!repair_has_quorum(repair))
        text_append(err->text, sizeof err->text, "%s did not come; %s", missing,
                    repair->survivors ? "all need the same name"
                                      : "they may have gone on without this rank");
    else
        text_append(err->text, sizeof err->text, "nobody took the place of %s%s", missing,
                    repair->keeps_placement ? "; with captured graphs, a spare must be on the lost "
                                              "rank's node, or on a new one that replaces all of it"
                                            : "");
}

void rendezvous_explain_timeout(const struct rendezvous *rendezvous, uint64_t timeout_ms,
                                struct error *err)
{
    size_t count;
    const uint32_t *missing = rendezvous_missing(rendezvous, &count);
    char ranks[160] = "";
    text_append_global_ranks(ranks, sizeof ranks, rendezvous->global_ranks, missing, count);
    error_format(err, COLL_ERR_TIMEOUT,
                 "join \"%s\" timed out after %llu ms: %s of %u never joined; all ranks need the "
                 "same user, name and token",
                 rendezvous->shown, (unsigned long long)timeout_ms, ranks, rendezvous->size);
    if (rendezvous->job.id || rendezvous->has_first_joins)
        text_append(err->text, sizeof err->text,
                    "; ranks whose first joins were not the same may need COLL_TOKEN to meet");
    if (!rendezvous->key.remote && !service.nodes.accepted)
        text_append(err->text, sizeof err->text,
                    "; all must be on this node, whose colld does not listen for others");
    if (rendezvous->spare)
        error_format(err, COLL_ERR_TIMEOUT,
                     "join \"%s\" timed out after %llu ms: no communicator grew by this spare",
                     rendezvous->shown, (unsigned long long)timeout_ms);
    if (rendezvous->repair)
        repair_explain(rendezvous, ranks, timeout_ms, err);
}
