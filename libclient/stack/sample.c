#include "libclient/stack/sample.h"

#include <elf.h>
#include <errno.h>
#include <sched.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>

#define STOP_TRIES 300 /* a millisecond apart */
#define TRACER_STACK_BYTES (64 * KIB)

/* ThreadSanitizer takes clone() for a fork, but leaves glibc's other name for it alone. */
int plain_clone(int (*run)(void *), void *stack, int flags, void *argument, ...) __asm__("__clone");

struct tracer {
    struct thread_sample *sample;
    pid_t process, thread;
    int error;
};

#if defined(__x86_64__)
static void sample_set_registers(struct thread_sample *sample, const struct user_regs_struct *r)
{
    const uint64_t ordered[] = {r->rax, r->rdx, r->rcx, r->rbx, r->rsi, r->rdi,
                                r->rbp, r->rsp, r->r8,  r->r9,  r->r10, r->r11,
                                r->r12, r->r13, r->r14, r->r15, r->rip};
    memcpy(sample->registers, ordered, sizeof ordered);
    sample->register_count = ARRAY_SIZE(ordered);
    sample->pc = r->rip;
    sample->sp = r->rsp;
}
#elif defined(__aarch64__)
static void sample_set_registers(struct thread_sample *sample, const struct user_regs_struct *r)
{
    memcpy(sample->registers, r->regs, sizeof r->regs);
    sample->registers[31] = sample->sp = r->sp;
    sample->register_count = SAMPLE_REGISTERS;
    sample->pc = r->pc;
}
#endif

static int tracer_copy(UNUSED const struct tracer *tracer)
{
#if defined(__x86_64__) || defined(__aarch64__)
    struct thread_sample *sample = tracer->sample;
    struct user_regs_struct registers;
    if (syscall(SYS_ptrace, PTRACE_GETREGSET, tracer->thread, NT_PRSTATUS,
                &(struct iovec){&registers, sizeof registers}))
        return errno;
    sample_set_registers(sample, &registers);
    /* Unlike memcpy(), this stops where the stack ends. */
    long bytes = syscall(SYS_process_vm_readv, tracer->process,
                         &(struct iovec){sample->stack, sizeof sample->stack}, 1,
                         &(struct iovec){(void *)sample->sp, sizeof sample->stack}, 1, 0);
    sample->stack_bytes = bytes > 0 ? (size_t)bytes : 0;
    return 0;
#else
    return ENOTSUP;
#endif
}

/* If the thread does not stop, this child's end lets go of it. */
static int tracer_trace(const struct tracer *tracer)
{
    if (syscall(SYS_ptrace, PTRACE_SEIZE, tracer->thread, NULL, NULL) ||
        syscall(SYS_ptrace, PTRACE_INTERRUPT, tracer->thread, NULL, NULL))
        return errno;
    int status = 0;
    for (int tries = 0; syscall(SYS_wait4, tracer->thread, &status, __WALL | WNOHANG, NULL) <= 0;) {
        if (++tries > STOP_TRIES)
            return ETIMEDOUT;
        syscall(SYS_nanosleep, &(struct timespec){.tv_nsec = MILLISECOND}, NULL);
    }
    int error = tracer_copy(tracer);
    /* It may have stopped on its way to a signal, which it must still get. */
    long signal_number = WIFSTOPPED(status) && !(status >> 16) ? WSTOPSIG(status) : 0;
    syscall(SYS_ptrace, PTRACE_DETACH, tracer->thread, NULL, signal_number);
    return error;
}

static int tracer_run(void *argument)
{
    struct tracer *tracer = argument;
    tracer->error = tracer_trace(tracer);
    return 0;
}

/* This thread sleeps until the child has ended, so the two can share its errno and its stack. */
static int tracer_spawn(struct thread_sample *sample, pid_t thread)
{
    _Alignas(16) char stack[TRACER_STACK_BYTES];
    struct tracer tracer = {sample, getpid(), thread, EPERM};
    pid_t child = plain_clone(tracer_run, stack + sizeof stack,
                              CLONE_VM | CLONE_VFORK | CLONE_FILES | CLONE_UNTRACED, &tracer);
    if (child < 0)
        return errno;
    waitpid(child, NULL, __WALL);
    return tracer.error;
}

int thread_sample_take(struct thread_sample *sample, pid_t thread)
{
    if (syscall(SYS_tgkill, getpid(), thread, 0)) /* Its number may be another process's by now. */
        return ESRCH;
    int error = tracer_spawn(sample, thread);
    /* Under Yama, a process must allow its descendants to trace it. */
    if (error != EPERM || prctl(PR_SET_PTRACER, getpid(), 0, 0, 0))
        return error;
    error = tracer_spawn(sample, thread);
    prctl(PR_SET_PTRACER, 0, 0, 0, 0);
    return error;
}
