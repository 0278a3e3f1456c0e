/*
 * Moves spares into the rendezvous of a grow or a repair. Until then each waits in one of its own,
 * under the same name. It runs on the control loop.
 */
#pragma once

#include "daemon/coordinator/waiting.h"

/* Whether it lacks ranks, and only spares are still to come. */
bool rendezvous_wants_spares(const struct rendezvous *rendezvous);

/* Takes them only if that completes it, so that a failed attempt costs them nothing. */
void rendezvous_take_spares(struct rendezvous *rendezvous);
