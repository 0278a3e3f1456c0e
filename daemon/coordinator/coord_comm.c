/* A formed communicator at its coordinator, which relays what one node must tell all others. */
#include "base/text.h"
#include "daemon/cluster/network.h"
#include "daemon/coordinator/name_guard.h"
#include "daemon/coordinator/shrink_agreement.h"

#define CENSUS_MS 1000

struct attendee {
    struct list of_downlink;
    struct downlink *downlink; /* NULL once the node is through */
    struct conference *conference;
    bool prepared, counted;
};

struct census {
    struct attendee *reporter;
    bool warning, of_pair;
    char text[FAULT_TEXT_SIZE], first[FAULT_TEXT_SIZE], stopped[FAULT_TEXT_SIZE];
    uint32_t lowest;
    uint32_t absent[]; /* [rank]: whether it is */
};

struct conference {
    uv_timer_t timer;
    struct list node;
    uint64_t id;
    char name[SHOWN_NAME_SIZE];
    struct placement placement;
    uint32_t present, prepared;
    bool failed;
    struct claim *claim;
    struct census *census;
    uint64_t censuses, warned_turn;
    struct attendee attendees[]; /* [node] */
};

static struct list conferences = {&conferences, &conferences};

static void conference_tell(struct conference *conference, const struct attendee *except,
                            Colld__Peer__Message__BodyCase body_case, const void *body)
{
    for (uint32_t node = 0; node < conference->placement.node_count; node++) {
        struct attendee *attendee = &conference->attendees[node];
        if (attendee != except && attendee->downlink)
            peer_send(&attendee->downlink->peer, conference->id, body_case, body);
    }
}

static void conference_fail(struct conference *conference, const struct fault *fault)
{
    for (uint32_t node = 0; !conference->failed && node < conference->placement.node_count; node++)
        if (conference->attendees[node].downlink)
            peer_send_failure(&conference->attendees[node].downlink->peer, conference->id, fault);
    conference->failed = true;
}

static void on_closed(uv_handle_t *handle)
{
    struct conference *conference = CONTAINER_OF(handle, struct conference, timer);
    placement_clear(&conference->placement);
    free(conference->census);
    free(conference);
}

static void attendee_leave(struct attendee *attendee)
{
    list_remove(&attendee->of_downlink);
    attendee->downlink = NULL;
    struct conference *conference = attendee->conference;
    if (--conference->present)
        return;
    claim_free(conference->claim);
    list_remove(&conference->node);
    uv_close((uv_handle_t *)&conference->timer, on_closed);
}

/* What a Form message is built from. */
struct draft {
    struct table table;
    uint32_t node_count, own_node;
    struct downlink *downlinks[MAX_RANKS];
    uint32_t node_of[MAX_RANKS], pids[MAX_RANKS];
    Colld__Peer__Node nodes[MAX_RANKS], *node_pointers[MAX_RANKS];
};

static void draft_fill(struct draft *draft, const struct enrolment *enrolments, uint32_t size)
{
    draft->node_count = 0;
    draft->own_node = MAX_RANKS;
    for (uint32_t rank = 0; rank < size; rank++) {
        struct downlink *downlink = enrolments[rank].downlink;
        uint32_t node = draft->node_count;
        while (node && draft->downlinks[node - 1] != downlink)
            node--;
        if (!node) {
            node = ++draft->node_count;
            draft->downlinks[node - 1] = downlink;
            Colld__Peer__Node *entry = draft->node_pointers[node - 1] = &draft->nodes[node - 1];
            if (downlink->peer.daemon == service.id)
                draft->own_node = node - 1;
            colld__peer__node__init(entry);
            entry->name = downlink->peer.name;
            entry->address = downlink->address;
            entry->card = card_to_wire(&downlink->card);
        }
        draft->node_of[rank] = node - 1;
        draft->pids[rank] = enrolments[rank].pid;
    }
}

static void conference_invite(struct conference *conference, struct draft *draft,
                              const struct proposal *proposal, uint32_t node)
{
    const struct placement *placement = &conference->placement;
    struct attendee *attendee = &conference->attendees[node];
    *attendee = (struct attendee){.downlink = draft->downlinks[node], .conference = conference};
    list_append(&attendee->downlink->attendees, &attendee->of_downlink);
    conference->present++;

    uint64_t tickets[MAX_LOCAL_RANKS];
    Colld__Peer__Form form = COLLD__PEER__FORM__INIT;
    form.n_nodes = draft->node_count;
    form.nodes = draft->node_pointers;
    form.n_node_of_rank = form.n_pid_of_rank = placement->size;
    form.node_of_rank = draft->node_of;
    form.pid_of_rank = draft->pids;
    form.self = node;
    form.n_table = SWITCH_COUNT;
    form.table = draft->table.from;
    form.coordinator = draft->own_node;
    form.n_left_out = proposal->left_out_count;
    form.left_out = proposal->left_out;
    form.n_tickets = placement_members(placement, node);
    form.tickets = tickets;
    for (size_t member = 0; member < form.n_tickets; member++)
        tickets[member] = proposal->enrolments[placement_ranks(placement, node)[member]].ticket;
    peer_send(&attendee->downlink->peer, conference->id, PEER_BODY(FORM), &form);
}

coll_status conference_form(const struct proposal *proposal, struct fault *fault)
{
    static struct draft draft; /* Only the pages that it needs are ever touched. */
    draft_fill(&draft, proposal->enrolments, proposal->size);
    draft.table = proposal->wishes;
    table_complete(&draft.table, service.config.table.from, SWITCH_COUNT);
    struct conference *conference =
        calloc(1, sizeof *conference + draft.node_count * sizeof *conference->attendees);
    if (!conference)
        return fault_set(fault, COLL_ERR_NO_MEMORY, "the coordinator is out of memory");
    if (!placement_init(&conference->placement, draft.node_of, proposal->size)) {
        free(conference);
        return fault_set(fault, COLL_ERR_LIMIT, "join \"%s\": a node may have at most %d ranks",
                         proposal->name, MAX_LOCAL_RANKS);
    }
    conference->id = proposal->id;
    if ((proposal->claims && !(conference->claim = claim_new(conference->id, proposal))) ||
        !council_convene(conference->id, proposal->enrolments, proposal->size)) {
        claim_free(conference->claim);
        placement_clear(&conference->placement);
        free(conference);
        return fault_set(fault, COLL_ERR_NO_MEMORY, "the coordinator is out of memory");
    }
    uv_timer_init(&service.loop, &conference->timer);
    list_append(&conferences, &conference->node);
    snprintf(conference->name, sizeof conference->name, "%s", proposal->name);
    for (uint32_t node = 0; node < draft.node_count; node++)
        conference_invite(conference, &draft, proposal, node);
    return COLL_OK;
}

bool conference_contest(uint64_t id, const struct fault *fault)
{
    list_for_each(struct conference, conference, &conferences, node) {
        if (conference->id == id && !conference->failed && council_contest(id)) {
            conference_fail(conference, fault);
            return true;
        }
    }
    return false;
}

static void attendee_tell(struct attendee *attendee, Colld__Peer__Message__BodyCase body_case,
                          const void *body)
{
    if (attendee->downlink)
        peer_send(&attendee->downlink->peer, attendee->conference->id, body_case, body);
}

/* Returns the first node that the census still waits for, or NULL. */
static const struct attendee *census_awaited(const struct conference *conference)
{
    for (uint32_t node = 0; node < conference->placement.node_count; node++)
        if (conference->attendees[node].downlink && !conference->attendees[node].counted)
            return &conference->attendees[node];
    return NULL;
}

static void census_explain(const struct conference *conference, char *text, size_t size)
{
    struct census *census = conference->census;
    const struct attendee *silent = census_awaited(conference);
    size_t count = 0;
    for (uint32_t rank = 0; rank < conference->placement.size; rank++)
        if (census->absent[rank])
            census->absent[count++] = rank;
    if (count) {
        text_append_ranks(text, size, census->absent, count);
        const char *not_yet = count == 1 ? "has not" : "have not";
        text_append(text, size, " %s arrived; %s", census->warning ? not_yet : "never",
                    census->first);
    } else if (*census->stopped) {
        text_append(text, size, "%s", census->stopped);
    } else if (silent) {
        uint32_t node = (uint32_t)(silent - conference->attendees);
        text_append(text, size, "node %s, with rank %u, does not answer",
                    silent->downlink->peer.name, placement_ranks(&conference->placement, node)[0]);
    } else {
        text_append(text, size, "all ranks arrived, so a GPU or a link is slow%s",
                    census->warning ? "" : ", or the time-out is too short");
    }
}

static void census_conclude(uv_timer_t *timer)
{
    struct conference *conference = CONTAINER_OF(timer, struct conference, timer);
    CLEANUP(free_pointer) struct census *census = conference->census;
    uv_timer_stop(timer);
    struct fault fault;
    fault_format(&fault, COLL_ERR_TIMEOUT, "%s: ", census->text);
    census_explain(conference, fault.text, sizeof fault.text);
    conference->census = NULL;
    Colld__Peer__Warning warning = COLLD__PEER__WARNING__INIT;
    warning.text = fault.text;
    if (!census->warning)
        conference_fail(conference, &fault);
    else if (census->of_pair)
        attendee_tell(census->reporter, PEER_BODY(WARNING), &warning);
    else
        conference_tell(conference, NULL, PEER_BODY(WARNING), &warning);
}

/* One at a time, but a time-out displaces a warning. All ranks report a collective; one is enough.
 */
static bool census_is_wanted(struct conference *conference, const Colld__Peer__Stalled *stalled)
{
    if (conference->failed ||
        (conference->census && (stalled->warning || !conference->census->warning)))
        return false;
    if (!stalled->warning || stalled->track != COLLECTIVE_TRACK)
        return true;
    bool news = stalled->turn != conference->warned_turn;
    conference->warned_turn = stalled->turn;
    return news;
}

static bool census_begin(struct attendee *reporter, const Colld__Peer__Stalled *stalled)
{
    struct conference *conference = reporter->conference;
    const struct placement *placement = &conference->placement;
    if (stalled->rank >= placement->size)
        return false;
    if (!census_is_wanted(conference, stalled))
        return true;
    struct fault fault;
    fault_from_peer(&fault, COLL_ERR_TIMEOUT, stalled->text);
    struct census *census = calloc(1, sizeof *census + placement->size * sizeof *census->absent);
    if (!census) {
        if (!stalled->warning)
            conference_fail(conference, &fault);
        return true;
    }
    free(conference->census);
    conference->census = census;
    *census = (struct census){reporter, stalled->warning, stalled->track != COLLECTIVE_TRACK,
                              .lowest = UINT32_MAX};
    memcpy(census->text, fault.text, sizeof census->text);
    Colld__Peer__Census question = COLLD__PEER__CENSUS__INIT;
    question.turn = stalled->turn;
    question.track = stalled->track;
    question.rank = stalled->rank;
    question.number = ++conference->censuses;
    for (uint32_t node = 0; node < placement->node_count; node++) {
        struct attendee *attendee = &conference->attendees[node];
        attendee->counted = census->of_pair && node != placement->node_of[stalled->rank];
        if (!attendee->counted)
            attendee_tell(attendee, PEER_BODY(CENSUS), &question);
    }
    uv_timer_start(&conference->timer, census_conclude, CENSUS_MS, 0);
    return true;
}

static bool census_count(struct attendee *attendee, const Colld__Peer__Absent *absent)
{
    struct conference *conference = attendee->conference;
    struct census *census = conference->census;
    if (!census || absent->number != conference->censuses)
        return true;
    for (size_t i = 0; i < absent->n_ranks; i++) {
        if (absent->ranks[i] >= conference->placement.size)
            return false;
        census->absent[absent->ranks[i]] = true;
    }
    if (absent->n_ranks && absent->ranks[0] < census->lowest) {
        census->lowest = absent->ranks[0];
        text_escape(census->first, sizeof census->first, absent->first);
    }
    if (!*census->stopped)
        text_escape(census->stopped, sizeof census->stopped, absent->stopped);
    attendee->counted = true;
    if (!census_awaited(conference))
        census_conclude(&conference->timer);
    return true;
}

/* The coordinator itself answers for nodes whose ranks have all gone. */
static void question_relay(struct attendee *asker, Colld__Peer__Question question)
{
    struct conference *conference = asker->conference;
    question.asker = (uint32_t)(asker - conference->attendees);
    conference_tell(conference, asker, PEER_BODY(QUESTION), &question);
    Colld__Peer__Answer nothing = COLLD__PEER__ANSWER__INIT;
    nothing.id = question.id;
    for (; nothing.node < conference->placement.node_count; nothing.node++)
        if (!conference->attendees[nothing.node].downlink)
            attendee_tell(asker, PEER_BODY(ANSWER), &nothing);
}

static bool answer_relay(struct attendee *attendee, Colld__Peer__Answer answer)
{
    struct conference *conference = attendee->conference;
    if (answer.asker >= conference->placement.node_count)
        return false;
    answer.node = (uint32_t)(attendee - conference->attendees);
    attendee_tell(&conference->attendees[answer.asker], PEER_BODY(ANSWER), &answer);
    return true;
}

static bool attendee_receive(struct attendee *attendee, const Colld__Peer__Message *message)
{
    struct conference *conference = attendee->conference;
    const struct placement *placement = &conference->placement;
    struct fault fault;
    switch (message->body_case) {
    case PEER_BODY(PREPARED):
        if (!attendee->prepared && ++conference->prepared == placement->node_count &&
            !conference->failed)
            conference_tell(conference, NULL, PEER_BODY(START),
                            &(Colld__Peer__Start)COLLD__PEER__START__INIT);
        attendee->prepared = true;
        return true;
    case PEER_BODY(FAILURE):
        fault_from_peer(&fault, message->failure->status, message->failure->text);
        conference_fail(conference, &fault);
        return true;
    case PEER_BODY(DEPARTURE):
        if (message->departure->rank >= placement->size ||
            &conference->attendees[placement->node_of[message->departure->rank]] != attendee ||
            message->departure->n_tracks != message->departure->n_finished)
            return false;
        conference_tell(conference, attendee, PEER_BODY(DEPARTURE), message->departure);
        return true;
    case PEER_BODY(STALLED):
        return census_begin(attendee, message->stalled);
    case PEER_BODY(QUESTION):
        question_relay(attendee, *message->question);
        return true;
    case PEER_BODY(ANSWER):
        return answer_relay(attendee, *message->answer);
    case PEER_BODY(ABSENT):
        return census_count(attendee, message->absent);
    case PEER_BODY(CLOSED):
        attendee_leave(attendee);
        return true;
    default:
        return false;
    }
}

bool conference_receive(struct downlink *downlink, const Colld__Peer__Message *message)
{
    list_for_each(struct attendee, attendee, &downlink->attendees, of_downlink)
        if (attendee->conference->id == message->communicator)
            return attendee_receive(attendee, message);
    return true;
}

void conferences_lose(struct downlink *downlink, const char *why)
{
    list_for_each(struct attendee, attendee, &downlink->attendees, of_downlink) {
        struct conference *conference = attendee->conference;
        uint32_t node = (uint32_t)(attendee - conference->attendees);
        char ranks[160] = "";
        text_append_ranks(ranks, sizeof ranks, placement_ranks(&conference->placement, node),
                          placement_members(&conference->placement, node));
        struct fault fault;
        fault_format(&fault, COLL_ERR_PEER_LOST, "\"%s\": lost the daemon on node %s, with %s: %s",
                     conference->name, downlink->peer.name, ranks, why);
        conference_fail(conference, &fault);
        attendee_leave(attendee);
    }
}
