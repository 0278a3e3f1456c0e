#!/usr/bin/env bash
# The faults of test_chaos.sh, and often two at a time, for jobs that repair themselves with spares.
# shellcheck source=tests/chaos/nodes.sh
source "$(dirname "$0")/nodes.sh"

COLLD_CHAOS_REPAIRS=1 COLLD_CHAOS_FAULTS=${COLLD_CHAOS_FAULTS:-3} test-chaos "${nodes[@]}"
