/*
 * The RPCs that a rank sends about a communicator that it has joined. proto/client.proto describes
 * each. They run on the control loop, which passes what concerns the data path on to the engine.
 */
#pragma once

#include "daemon/session/session.h"

void rank_rpc_leave(struct session *session, uint64_t rpc_id, const Colld__Leave *leave);
void rank_rpc_submit(struct session *session, uint64_t rpc_id, const Colld__Submit *submit);
void rank_rpc_forget(struct session *session, uint64_t rpc_id, const Colld__Forget *forget);
void rank_rpc_report(struct session *session, uint64_t rpc_id, const Colld__Report *report);
void rank_rpc_map_peer(struct session *session, uint64_t rpc_id, const Colld__MapPeer *map);
