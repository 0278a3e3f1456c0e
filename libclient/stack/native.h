/*
 * The native stack of another thread of this process. A sample of the thread is unwound with
 * elfutils' libdw, which is loaded only then; without it there is only the innermost function. The
 * stack reporter calls this.
 */
#pragma once

#include "base/util.h"

/* Appends a heading and a line for each frame, or why it cannot. Nothing for a thread that ended.
 */
void native_stack_describe(pid_t thread, const char *which, char *text, size_t size);
