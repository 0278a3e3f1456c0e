#include "cli/ctl/common/text_table.h"

#include "base/text.h"

#include <err.h>
#include <stdarg.h>
#include <string.h>
#include <wchar.h>

#define LONGEST_CELL 1024
#define GAP 2

struct cell {
    char *text;
    enum style style;
};

void text_table_add(struct text_table *table, const char *format, ...)
{
    char text[LONGEST_CELL], safe[LONGEST_CELL];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    struct cell *cells = table->cells;
    if (!(table->count & (table->count - 1))) /* Its room doubles. */
        cells = reallocarray(cells, max_u64(2 * table->count, 1), sizeof *cells);
    char *copy = strdup(text_escape(safe, sizeof safe, text));
    if (!cells || !copy)
        errx(EXIT_FAILURE, "out of memory");
    table->cells = cells;
    cells[table->count++] = (struct cell){copy, STYLE_PLAIN};
}

void text_table_style(struct text_table *table, enum style style)
{
    table->cells[table->count - 1].style = style;
}

/* In the terminal's columns. */
static size_t text_width(const char *text)
{
    wchar_t wide[LONGEST_CELL];
    size_t length = mbstowcs(wide, text, ARRAY_SIZE(wide));
    int width = length == (size_t)-1 ? -1 : wcswidth(wide, length);
    return width < 0 ? strlen(text) : (size_t)width;
}

static void row_print(const struct text_table *table, const struct cell *cells,
                      const size_t *widths, size_t columns)
{
    size_t spaces = GAP * (table->indent + 1);
    for (size_t column = 0; column < columns; column++) {
        size_t spare = widths[column] - text_width(cells[column].text);
        bool right = table->headings[column][0] == '>';
        printf("%*s", (int)(spaces + (right ? spare : 0)), "");
        output_text(cells[column].style, "%s", cells[column].text);
        spaces = GAP + (right ? 0 : spare);
    }
    putchar('\n');
}

void text_table_finish(struct text_table *table)
{
    struct cell headings[MAX_COLUMNS];
    size_t widths[MAX_COLUMNS] = {0}, columns = 0;
    for (const char *text; columns < MAX_COLUMNS && (text = table->headings[columns]); columns++) {
        headings[columns] = (struct cell){(char *)text + (*text == '>'), STYLE_DIM};
        widths[columns] = text_width(headings[columns].text);
    }
    for (size_t i = 0; columns && i < table->count; i++)
        widths[i % columns] = max_u64(widths[i % columns], text_width(table->cells[i].text));
    if (table->count)
        row_print(table, headings, widths, columns);
    for (size_t first = 0; columns && first + columns <= table->count; first += columns)
        row_print(table, &table->cells[first], widths, columns);
    while (table->count)
        free(table->cells[--table->count].text);
    free(table->cells);
    table->cells = NULL;
}
