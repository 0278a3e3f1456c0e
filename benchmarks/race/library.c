#include "benchmarks/race/library.h"

#include "benchmarks/race/require.h"

#include <dlfcn.h>

struct library nccl;
struct colld_library colld;

static void *function_find(void *library, const char *name)
{
    void *function = dlsym(library, name);
    REQUIRE(function, "%s", dlerror());
    return function;
}

void library_load(const char *path)
{
    void *library = dlopen(path, RTLD_NOW);
    REQUIRE(library, "%s", dlerror());
#define X(name) nccl.name = (__typeof__(nccl.name))function_find(library, "nccl" #name);
    LIBRARY_FUNCTIONS(X)
#undef X
#define X(name) nccl.name = (__typeof__(nccl.name))dlsym(library, "nccl" #name);
    LATER_FUNCTIONS(X)
#undef X
#define X(name) colld.name = (__typeof__(colld.name))dlsym(library, "coll_" #name);
    COLLD_FUNCTIONS(X)
#undef X
}

void library_require(ncclResult_t result, const char *name)
{
    REQUIRE(!result, "%s: %s: %s", name, nccl.GetErrorString(result), nccl.GetLastError(NULL));
}
