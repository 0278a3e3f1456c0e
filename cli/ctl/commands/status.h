/* The parts of `colld-ctl status` that `top` and `topology` show too. */
#pragma once

#include "cli/ctl/common/text_table.h"

void status_show_title(const json_t *daemon);
void status_show_peers(const json_t *peers);
void status_add_last_call(struct text_table *table, const json_t *rank);
