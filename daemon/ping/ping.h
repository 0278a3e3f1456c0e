/*
 * The asking side of `colld-ctl ping`. It takes each step that a job would take to reach another
 * daemon, on a control connection of its own, and reports how far it got. A ping runs on the
 * control loop, and frees itself when it is done.
 */
#pragma once

#include "base/error.h"

#include <jansson.h>

/* Runs once, from the loop, and takes the report. There is a report even if a step has failed. */
typedef void ping_done(void *context, json_t *report);

/* `restricted` applies the limits of egress.h. done() follows unless this fails. */
coll_status ping_start(const char *address, bool restricted, ping_done *done, void *context,
                       struct error *err);

/* Ends all pings that are under way. */
void pings_close(void);
