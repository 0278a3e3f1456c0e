#!/usr/bin/env bash
# Kills and stops ranks and daemons, and cuts, slows and resets links. main.c lists the variables that steer it.
# shellcheck source=tests/chaos/nodes.sh
source "$(dirname "$0")/nodes.sh"

test-chaos "${nodes[@]}"
