#include "daemon/upgrade/claim.h"

#include "daemon/device/host.h"
#include "daemon/device/region.h"
#include "proto/release.h"

bool session_is_pinned(const struct session *session)
{
    list_for_each(struct membership, membership, &session->memberships, of_session)
        if (!membership_seeks_ranks(membership) || !membership->join.request.data)
            return true;
    list_for_each(struct region, region, &session->regions, of_owner)
        if (region->device != &host_device)
            return true;
    return false;
}

static uint64_t hash_text(uint64_t hash, const char *text)
{
    do
        hash = hash_mix(hash, (uint8_t)*text);
    while (*text++);
    return hash;
}

/* Processes of one client protocol must agree on the key. Spares match any launch. */
static Colld__Sibling__Claim claim_for(const struct membership *membership, bool of_spares)
{
    Colld__Sibling__Claim claim = COLLD__SIBLING__CLAIM__INIT;
    uint64_t kind = (uint64_t)of_spares << 1 | !*membership->join.coord_conn->coordinator;
    claim.job = membership->join.together;
    claim.user = membership->session->user;
    claim.key = hash_mix(hash_text(hash_text(kind, membership->name), membership->join.token),
                         of_spares ? 0 : membership->join.launch);
    return claim;
}

static int claim_compare(const void *first, const void *second)
{
    const Colld__Sibling__Claim *a = *(Colld__Sibling__Claim *const *)first,
                                *b = *(Colld__Sibling__Claim *const *)second;
    return a->user != b->user ? (a->user > b->user) - (a->user < b->user)
                              : (a->key > b->key) - (a->key < b->key);
}

static void claims_add_session(struct claims *own, Colld__Sibling__Claim *room,
                               const struct session *session)
{
    int pinned = -1;
    list_for_each(struct membership, membership, &session->memberships, of_session) {
        if (!membership_seeks_ranks(membership) || membership->join.spare)
            continue;
        pinned = pinned < 0 ? session_is_pinned(session) : pinned;
        bool takes_spares = membership->join.vacancies || membership->join.repair;
        for (int of_spares = 0; of_spares <= takes_spares; of_spares++) {
            room[own->count] = claim_for(membership, of_spares);
            room[own->count].pinned = pinned;
            own->claims[own->count] = &room[own->count];
            own->count++;
        }
    }
}

bool claims_make(struct claims *own)
{
    size_t most = 1, kept = 0;
    list_for_each(struct session, session, sessions_all(), node)
        list_for_each(struct membership, membership, &session->memberships, of_session)
            most += membership_seeks_ranks(membership) ? 2 : 0;
    *own = (struct claims){malloc(most * (sizeof(void *) + sizeof **own->claims)), 0};
    if (!own->claims)
        return false;
    list_for_each(struct session, session, sessions_all(), node)
        claims_add_session(own, (void *)(own->claims + most), session);
    qsort(own->claims, own->count, sizeof(void *), claim_compare);
    for (size_t i = 0; i < own->count; i++) {
        if (kept && !claim_compare(&own->claims[kept - 1], &own->claims[i]))
            own->claims[kept - 1]->pinned |= own->claims[i]->pinned;
        else
            own->claims[kept++] = own->claims[i];
    }
    own->count = kept;
    return true;
}

static const Colld__Sibling__Claim *claim_find(Colld__Sibling__Claim *const *claims, size_t count,
                                               const struct membership *membership)
{
    const Colld__Sibling__Claim wanted = claim_for(membership, membership->join.spare),
                                *key = &wanted;
    Colld__Sibling__Claim **found =
        count ? bsearch(&key, claims, count, sizeof(void *), claim_compare) : NULL;
    return found ? *found : NULL;
}

static const Colld__Sibling__Claim *sibling_claim(const struct sibling *sibling,
                                                  const struct membership *membership)
{
    const Colld__Sibling__Report *report = sibling->report;
    return sibling_serves(sibling) && report->client_protocol == this_release.client_protocol
               ? claim_find(report->claims, report->n_claims, membership)
               : NULL;
}

/* The higher, the better. */
static uint64_t claim_worth(const Colld__Sibling__Claim *claim, uint64_t started)
{
    return claim ? (uint64_t)claim->pinned << 63 | (INT64_MAX - started) : 0;
}

struct sibling *claims_find_better(const struct claims *own, const struct membership *membership)
{
    struct sibling *best = NULL;
    uint64_t most = claim_worth(claim_find(own->claims, own->count, membership), service.started);
    list_for_each(struct sibling, sibling, siblings_all(), node) {
        uint64_t worth = claim_worth(sibling_claim(sibling, membership), sibling->report->started);
        best = worth > most ? sibling : best;
        most = max_u64(most, worth);
    }
    return best;
}

const struct sibling *claims_find_rival(const struct claims *own,
                                        const struct membership *membership)
{
    const Colld__Sibling__Claim *claim = claim_find(own->claims, own->count, membership);
    list_for_each(struct sibling, sibling, siblings_all(), node) {
        const Colld__Sibling__Claim *other = sibling_claim(sibling, membership);
        if (claim && claim->pinned && other && other->pinned &&
            (!claim->job || !other->job || claim->job == other->job))
            return sibling;
    }
    return NULL;
}
