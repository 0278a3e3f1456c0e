/* Faults on the rails' cables that a running job must not notice. */
#pragma once

#include "tests/chaos/cluster.h"

struct link_job {
    const struct cluster *cluster;
    uint64_t *random;
    void (*await_progress)(void *context); /* until every rank has checked a few more calls */
    void *context;
};

/* Strikes until COLLD_CHAOS_LINK_FAULTS have hit. */
void link_faults_play(const struct link_job *job);

/* Silences a cable and mends it, and times how traffic leaves and returns. For two nodes' job. */
void link_faults_time_failover(const struct link_job *job);

/* What these have done so far. */
void link_faults_print(void);
