/*
 * Copies to memory that another core will read, with ordinary or with non-temporal (streaming)
 * stores. Between cores that share a cache, ordinary stores are fastest. Between others they must
 * win each line back from the reader, which can be ten times slower than streaming past the caches.
 */
#pragma once

#include "libclient/queue/choice.h"

void adaptive_copy_run(struct choice *streaming, void *to, const void *from, size_t bytes);
