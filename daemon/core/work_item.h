/*
 * Slow work that the control loop hands to the worker thread. The caller owns the item, usually as
 * part of a larger object, and keeps it until done() runs.
 */
#pragma once

#include "daemon/core/quota.h"

struct work_item {
    struct message message;
    struct account *account; /* in whose turn it runs, or NULL */
    void (*run)(struct work_item *item);
    void (*done)(struct work_item *item);
};

/* Calls run() on the worker thread, and then done() on the control loop. */
void work_item_start(struct work_item *item, void (*run)(struct work_item *),
                     void (*done)(struct work_item *));
