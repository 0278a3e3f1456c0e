/*
 * Chooses the spares for the ranks that a grow adds, or that a repair has lost. It is a pure
 * function, for the control loop.
 */
#pragma once

#include "daemon/coordinator/joiner.h"

struct spare {
    const struct node_conn *node_conn;
    const uint32_t *claim; /* the global rank whose place it wants, or NULL for any */
    uint32_t rank;         /* the result; NO_VACANCY if it is not taken */
};

#define NO_VACANCY UINT32_MAX

struct vacancies {
    const struct joiner *joiners; /* [rank]; a vacancy has no node conn */
    const uint32_t *global_ranks; /* [rank], or NULL */
    const uint32_t *node_of;      /* [rank]: ranks share a node just as these do; or NULL */
    uint32_t size;
};

/* Fills all vacancies or none. Earlier spares come first, but after those with a claim. */
bool vacancies_fill(const struct vacancies *vacancies, struct spare *spares, size_t count);
