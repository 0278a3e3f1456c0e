/* Bounded string building, and making users' text safe to show. */
#pragma once

#include "base/util.h"

/* Appends to the string in buffer, cutting it at size - 1 bytes. */
void text_append(char *buffer, size_t size, const char *format, ...) PRINTF_LIKE(3);

/* Appends ascending ranks as "rank 3" or "ranks 0-2, 5". */
void text_append_ranks(char *buffer, size_t size, const uint32_t *ranks, size_t count);

/*
 * Messages name a communicator's ranks by their numbers in the job, and say "global rank 6" where
 * that is another number. `global_ranks` has one for each rank, or is NULL.
 */
static inline uint32_t global_rank(const uint32_t *global_ranks, uint32_t rank)
{
    return global_ranks ? global_ranks[rank] : rank;
}

struct rank_name {
    char text[sizeof "global rank 4294967295"];
};

struct rank_name rank_name(uint32_t rank, uint32_t global);
#define RANK_NAME(global_ranks, rank) (rank_name(rank, global_rank(global_ranks, rank)).text)

void text_append_global_ranks(char *buffer, size_t size, const uint32_t *global_ranks,
                              const uint32_t *ranks, size_t count);

/* Copies text, writing control characters and invalid UTF-8 as \xNN. Returns buffer. */
const char *text_escape(char *buffer, size_t size, const char *text);

/* Parses all of text as a decimal number that is at most max. */
bool text_to_number(const char *text, uint64_t max, uint64_t *value);

/* Cuts the spaces off its end, and returns what follows those at its start. */
char *text_trim(char *text);

/* Whether it is one of the words, which single spaces separate. Ignores letter case. Takes NULL. */
bool text_is_among(const char *text, const char *words);
