#include "libclient/stack/python.h"

#include "base/mailbox.h"
#include "base/text.h"
#include "proto/limits.h"

#include <dlfcn.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>

#define GIL_TIME (500 * MILLISECOND)
#define MOST_READERS 4 /* that may be left waiting for the GIL */
#define PY_FILE_INPUT 257

/*
 * It imports nothing that is not loaded, since the rank may hang with the import lock held. CPython
 * lists its oldest thread last.
 */
static const char program[] =
    "def describe():\n"
    "    import sys\n"
    "    frames, lines = sys._current_frames(), []\n"
    "    threading = sys.modules.get('threading')\n"
    "    names = {t.ident: t.name for t in threading.enumerate()} if threading else {}\n"
    "    main = threading.main_thread().ident if threading else [*frames][-1]\n"
    "    names.setdefault(main, 'MainThread')\n"
    "    for ident in sorted(frames, key=lambda ident: ident != main):\n"
    "        frame, name = frames[ident], names.get(ident, ident)\n"
    "        if frame.f_globals is globals() or str(name).startswith('colld'):\n"
    "            continue\n"
    "        depth = 6 if lines else 24\n"
    "        lines.append(f'Python thread {name}')\n"
    "        while frame and depth:\n"
    "            code = frame.f_code\n"
    "            lines.append(f'  {code.co_name} ({code.co_filename}:{frame.f_lineno})')\n"
    "            frame, depth = frame.f_back, depth - 1\n"
    "    frames.clear()\n"
    "    return '\\n'.join(lines).encode(errors='replace')\n"
    "text = describe()\n";

#define PYTHON_FUNCTIONS(X)                                                                        \
    X(int, Py_IsInitialized, void)                                                                 \
    X(int, PyGILState_Ensure, void)                                                                \
    X(void, PyGILState_Release, int)                                                               \
    X(void *, Py_CompileString, const char *, const char *, int)                                   \
    X(void *, PyEval_GetBuiltins, void)                                                            \
    X(void *, PyEval_EvalCode, void *, void *, void *)                                             \
    X(void *, PyDict_New, void)                                                                    \
    X(void, PyDict_Clear, void *)                                                                  \
    X(int, PyDict_SetItemString, void *, const char *, void *)                                     \
    X(void *, PyDict_GetItemString, void *, const char *)                                          \
    X(const char *, PyBytes_AsString, void *)                                                      \
    X(void, PyErr_Clear, void)                                                                     \
    X(void, Py_DecRef, void *)

/* Its thread and the caller both hold it, since the caller may give up first. */
struct reader {
#define X(result, name, ...) result (*name)(__VA_ARGS__);
    PYTHON_FUNCTIONS(X)
#undef X
    _Atomic int holders;
    sem_t done;
    char text[MAX_STACK_BYTES];
};

static _Atomic int reader_count;

static void reader_release(struct reader *reader)
{
    if (--reader->holders)
        return;
    sem_destroy(&reader->done);
    free(reader);
    reader_count--;
}

static bool reader_find_python(struct reader *reader)
{
    bool found = true;
#define X(result, name, ...)                                                                       \
    found &= (*(void **)&reader->name = dlsym(RTLD_DEFAULT, #name)) != NULL;
    PYTHON_FUNCTIONS(X)
#undef X
    return found && reader->Py_IsInitialized();
}

static void reader_evaluate(struct reader *reader, void *globals)
{
    void *code = NULL, *result = NULL;
    if (!reader->PyDict_SetItemString(globals, "__builtins__", reader->PyEval_GetBuiltins()) &&
        (code = reader->Py_CompileString(program, "<colld>", PY_FILE_INPUT)) &&
        (result = reader->PyEval_EvalCode(code, globals, globals)))
        snprintf(reader->text, sizeof reader->text, "%s",
                 reader->PyBytes_AsString(reader->PyDict_GetItemString(globals, "text")));
    reader->PyErr_Clear();
    reader->Py_DecRef(result);
    reader->Py_DecRef(code);
    reader->PyDict_Clear(globals);
}

/* An interpreter that is ending never lets this thread go on, which harms nothing. */
static void *reader_run(void *argument)
{
    struct reader *reader = argument;
    int state = reader->PyGILState_Ensure();
    void *globals = reader->PyDict_New();
    if (globals)
        reader_evaluate(reader, globals);
    reader->Py_DecRef(globals);
    reader->PyGILState_Release(state);
    sem_post(&reader->done);
    reader_release(reader);
    return NULL;
}

static bool reader_await(struct reader *reader)
{
    pthread_t thread;
    reader->holders++;
    if (reader_count > MOST_READERS || thread_start(&thread, "collclient-py", reader_run, reader)) {
        reader->holders--;
        return false;
    }
    pthread_detach(thread);
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline =
        timespec_from((uint64_t)deadline.tv_sec * SECOND + (uint64_t)deadline.tv_nsec + GIL_TIME);
    return !sem_timedwait(&reader->done, &deadline);
}

bool python_stacks_describe(char *text, size_t size)
{
    struct reader *reader = calloc(1, sizeof *reader);
    if (!reader)
        return false;
    reader_count++;
    reader->holders = 1;
    sem_init(&reader->done, 0, 0);
    bool found = reader_find_python(reader), answered = found && reader_await(reader);
    bool described = answered && *reader->text;
    if (described)
        text_append(text, size, "%s\n", reader->text);
    else if (found && !answered)
        text_append(text, size, "no Python stack: a thread holds the GIL\n");
    reader_release(reader);
    return described;
}
