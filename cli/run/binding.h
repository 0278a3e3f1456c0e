/*
 * Which CPUs each rank runs on. The supervisor divides the allowed CPUs once, and each child
 * applies its share before it runs the rank's command.
 */
#pragma once

#include "base/util.h"

enum binding_policy {
    BINDING_SHARE, /* an even share, so that a rank's threads have room; none if CPUs are short */
    BINDING_CORE,  /* one CPU, even if ranks must share it */
    BINDING_NONE,
};

struct binding;

/* *binding is NULL if the ranks are to be left alone. */
bool binding_new(enum binding_policy policy, unsigned ranks, struct binding **binding);
void binding_free(struct binding *binding);

/* Binds the calling process, or warns. Takes NULL. */
void binding_apply(const struct binding *binding, unsigned rank);
