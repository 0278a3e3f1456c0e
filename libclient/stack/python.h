/*
 * The stacks of a Python interpreter in this process, if there is one. They come from
 * sys._current_frames(), through functions of Python's stable ABI that are looked up at run time.
 * That needs the GIL, so a thread of its own waits for it. The stack reporter calls this.
 */
#pragma once

#include "base/util.h"

/* Appends them. Returns false if it has none, and then appends why, if there is an interpreter. */
bool python_stacks_describe(char *text, size_t size);
