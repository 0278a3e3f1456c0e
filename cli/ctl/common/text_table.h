/*
 * A table with aligned columns. The caller sets the headings, adds cells row by row, and then calls
 * text_table_finish().
 */
#pragma once

#include "cli/ctl/common/output.h"

#define MAX_COLUMNS 12

struct text_table {
    const char *headings[MAX_COLUMNS]; /* one that starts with > is aligned to the right */
    unsigned indent;
    struct cell *cells;
    size_t count;
};

void text_table_add(struct text_table *table, const char *format, ...) PRINTF_LIKE(2);

/* Sets the style of the cell that was added last. */
void text_table_style(struct text_table *table, enum style style);

/* Prints the table unless it has no rows, and frees its cells. */
void text_table_finish(struct text_table *table);
