/* Aligned columns. Cells are added row by row. */
#pragma once

#include "cli/ctl/common/output.h"

#define MAX_COLUMNS 12

struct table {
    const char *headings[MAX_COLUMNS]; /* one that starts with > is aligned to the right */
    unsigned indent;
    struct cell *cells;
    size_t count;
};

void table_add(struct table *table, const char *format, ...) PRINTF_LIKE(2);

/* Of the cell that was added last. */
void table_style(struct table *table, enum style style);

/* Prints the table unless it has no rows, and frees its cells. */
void table_finish(struct table *table);
