/*
 * Copies the registers and the stack of another thread of this process, without a signal. Only
 * ptrace can read registers, and no thread may trace its own process. So a child that shares this
 * process's memory does it, as in LeakSanitizer, and holds the thread only while it copies. The
 * child sends no SIGCHLD, and wait() does not see it. The stack reporter calls this.
 */
#pragma once

#include "base/util.h"

#define SAMPLE_REGISTERS 32

struct thread_sample {
    uint64_t registers[SAMPLE_REGISTERS]; /* by DWARF's numbers */
    unsigned register_count;
    uint64_t pc, sp;
    size_t stack_bytes;
    char stack[256 * KIB]; /* from sp upwards */
};

/* Returns 0 or an errno value: ETIMEDOUT if the thread is in a wait that nothing interrupts. */
int thread_sample_take(struct thread_sample *sample, pid_t thread);
