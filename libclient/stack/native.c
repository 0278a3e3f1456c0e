#include "libclient/stack/native.h"

#include "base/text.h"
#include "libclient/stack/sample.h"

#include <dlfcn.h>
#include <errno.h>
#include <string.h>

#define MOST_FRAMES 24

/* libdwfl.h's Dwfl_Callbacks and Dwfl_Thread_Callbacks. */
struct file_callbacks {
    void *find_elf;
    int (*find_debuginfo)(void);
    void *section_address, *debuginfo_path;
};

struct thread_callbacks {
    pid_t (*next_thread)(void *dwfl, void *argument, void **thread_argument);
    void *get_thread;
    bool (*memory_read)(void *dwfl, uint64_t address, uint64_t *word, void *argument);
    bool (*set_initial_registers)(void *thread, void *argument);
    void *detach, *thread_detach;
};

#define LIBDW_FUNCTIONS(X)                                                                         \
    X(void *, dwfl_begin, const struct file_callbacks *)                                           \
    X(int, dwfl_linux_proc_report, void *, pid_t)                                                  \
    X(int, dwfl_report_end, void *, void *, void *)                                                \
    X(bool, dwfl_attach_state, void *, void *, pid_t, const struct thread_callbacks *, void *)     \
    X(int, dwfl_getthread_frames, void *, pid_t, int (*)(void *, void *), void *)                  \
    X(bool, dwfl_thread_state_registers, void *, int, unsigned, const uint64_t *)                  \
    X(void, dwfl_thread_state_register_pc, void *, uint64_t)                                       \
    X(bool, dwfl_frame_pc, void *, uint64_t *, bool *)                                             \
    X(void *, dwfl_addrmodule, void *, uint64_t)                                                   \
    X(const char *, dwfl_module_addrname, void *, uint64_t)                                        \
    X(void, dwfl_end, void *)

struct unwinder {
#define X(result, name, ...) result (*name)(__VA_ARGS__);
    LIBDW_FUNCTIONS(X)
#undef X
    void *dwfl;
    pid_t thread;
    unsigned frames;
    char *text;
    size_t size;
    struct thread_sample sample;
};

/* `name` may be NULL. */
static void unwinder_add_frame(struct unwinder *unwinder, uint64_t pc, const char *name)
{
    char *(*demangle)(const char *, char *, size_t *, int *);
    *(void **)&demangle = dlsym(RTLD_DEFAULT, "__cxa_demangle");
    Dl_info info = {0};
    dladdr((void *)pc, &info);
    name = name ? name : info.dli_sname;
    CLEANUP(free_pointer)
    char *plain =
        name && demangle && !strncmp(name, "_Z", 2) ? demangle(name, NULL, NULL, NULL) : NULL;
    name = plain ? plain : name;
    text_append(unwinder->text, unwinder->size, "  %.160s (%s+%#llx)\n", name ? name : "?",
                info.dli_fname ? info.dli_fname : "",
                (unsigned long long)(pc - (uintptr_t)info.dli_fbase));
    unwinder->frames++;
}

static pid_t on_next_thread(UNUSED void *dwfl, void *argument, void **thread_argument)
{
    bool first = !*thread_argument;
    *thread_argument = argument;
    return first ? ((struct unwinder *)argument)->thread : 0;
}

static bool on_memory_read(UNUSED void *dwfl, uint64_t address, uint64_t *word, void *argument)
{
    const struct thread_sample *sample = &((struct unwinder *)argument)->sample;
    uint64_t offset = address - sample->sp;
    if (offset >= sample->stack_bytes || sample->stack_bytes - offset < sizeof *word)
        return false;
    memcpy(word, sample->stack + offset, sizeof *word);
    return true;
}

static bool on_initial_registers(void *thread, void *argument)
{
    struct unwinder *unwinder = argument;
    const struct thread_sample *sample = &unwinder->sample;
    unwinder->dwfl_thread_state_register_pc(thread, sample->pc);
    return unwinder->dwfl_thread_state_registers(thread, 0, sample->register_count,
                                                 sample->registers);
}

static int on_frame(void *frame, void *argument)
{
    struct unwinder *unwinder = argument;
    uint64_t pc;
    bool innermost;
    if (!unwinder->dwfl_frame_pc(frame, &pc, &innermost))
        return 1;
    pc -= !innermost; /* A return address may lie in the next function. */
    void *module = unwinder->dwfl_addrmodule(unwinder->dwfl, pc);
    unwinder_add_frame(unwinder, pc, module ? unwinder->dwfl_module_addrname(module, pc) : NULL);
    return unwinder->frames == MOST_FRAMES;
}

/* libdw's own search might download from a debuginfod server. */
static int find_no_debuginfo(void)
{
    return -1;
}

static bool unwinder_load(struct unwinder *unwinder, void *library)
{
    bool found = true;
#define X(result, name, ...) found &= (*(void **)&unwinder->name = dlsym(library, #name)) != NULL;
    LIBDW_FUNCTIONS(X)
#undef X
    return found;
}

static void unwinder_run(struct unwinder *unwinder, void *library)
{
    static const struct thread_callbacks threads = {.next_thread = on_next_thread,
                                                    .memory_read = on_memory_read,
                                                    .set_initial_registers = on_initial_registers};
    struct file_callbacks files = {.find_elf = dlsym(library, "dwfl_linux_proc_find_elf"),
                                   .find_debuginfo = find_no_debuginfo};
    if (!unwinder_load(unwinder, library) || !(unwinder->dwfl = unwinder->dwfl_begin(&files)))
        return;
    if (!unwinder->dwfl_linux_proc_report(unwinder->dwfl, getpid()) &&
        !unwinder->dwfl_report_end(unwinder->dwfl, NULL, NULL) &&
        unwinder->dwfl_attach_state(unwinder->dwfl, NULL, getpid(), &threads, unwinder))
        unwinder->dwfl_getthread_frames(unwinder->dwfl, unwinder->thread, on_frame, unwinder);
    unwinder->dwfl_end(unwinder->dwfl);
}

static void unwinder_describe(struct unwinder *unwinder)
{
    void *library = dlopen("libdw.so.1", RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (library) {
        unwinder_run(unwinder, library);
        dlclose(library);
    }
    if (!unwinder->frames)
        unwinder_add_frame(unwinder, unwinder->sample.pc, NULL);
    if (!library)
        text_append(unwinder->text, unwinder->size, "  its callers need elfutils' libdw.so.1\n");
}

static const char *sample_failure(int error)
{
    if (error == EPERM)
        return "ptrace is forbidden here, or a debugger is attached";
    return error == ETIMEDOUT ? "it is blocked in the kernel" : strerror(error);
}

void native_stack_describe(pid_t thread, const char *which, char *text, size_t size)
{
    CLEANUP(free_pointer) struct unwinder *unwinder = calloc(1, sizeof *unwinder);
    int error = unwinder ? thread_sample_take(&unwinder->sample, thread) : ENOMEM;
    if (error && error != ESRCH)
        text_append(text, size, "no stack of %s: %s\n", which, sample_failure(error));
    if (error)
        return;
    text_append(text, size, "%s, %d\n", which, thread);
    unwinder->thread = thread;
    unwinder->text = text;
    unwinder->size = size;
    unwinder_describe(unwinder);
}
