/* What a real HIP runtime can show without a GPU. COLL_HIP_LIBRARY chooses among several. */
#include "gpu/backend.h"
#include "gpu/hip_api.h"

#include <dlfcn.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

static void *library;

static void a_runtime_that_is_only_loaded_is_not_in_use(UNUSED void **state)
{
    int (*hsa_system_info)(int, void *) =
        (int (*)(int, void *))dlsym(library, "hsa_system_get_info");
    uint16_t version = 0;
    assert_non_null(hsa_system_info);
    assert_null(gpu_driver_in_use());
    assert_int_not_equal(hsa_system_info(0, &version), 0);
}

static void no_gpu_is_explained(UNUSED void **state)
{
    struct error err;
    assert_null(gpu_driver_load(GPU_HIP, &err));
    assert_string_equal(err.text, "the HIP runtime finds no GPU");
    assert_null(gpu_driver_in_use());

    const struct gpu_driver *hip = gpu_hip_backend.driver;
    struct gpu_pointer pointer = {0};
    struct gpu_scope scope;
    hip->pointer_describe(&pointer, &pointer);
    assert_int_equal(pointer.memory, GPU_MEMORY_UNKNOWN);
    assert_int_equal(hip->device_current(), -1);
    assert_in_range(hip->enter(0, &scope), API_NO_DEVICE, API_INVALID_DEVICE);
    assert_string_equal(hip->error_name(API_NOT_SUPPORTED), "hipErrorNotSupported");
}

static void symbol_expect(const char *name)
{
    bool is_later =
        !strcmp(name, "hipLaunchHostFunc") && gpu_hip_backend.driver->version < HIP_RELEASE(6, 0);
    if (!is_later && !dlsym(library, name))
        fail_msg("the runtime lacks %s", name);
}

static void every_symbol_resolves(UNUSED void **state)
{
#define X(member, symbol) symbol_expect(#symbol);
    HIP_SYMBOLS(X)
    const struct gpu_driver *hip = gpu_hip_backend.driver;
    printf("HIP version %d\n", hip->version);
    if (hip->version >= HIP_RELEASE(6, 0)) {
        HIP6_SYMBOLS(X)
    }
    if (hip->version < HIP_RELEASE(6, 2))
        assert_int_equal(hip->graph_on_release(NULL, free, NULL), API_NOT_SUPPORTED);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_runtime_that_is_only_loaded_is_not_in_use),
        cmocka_unit_test(no_gpu_is_explained),
        cmocka_unit_test(every_symbol_resolves),
    };
    setenv("HIP_VISIBLE_DEVICES", "-1", 1);
    const char *const chosen[] = {getenv(gpu_hip_backend.variable), NULL};
    for (const char *const *name = chosen[0] ? chosen : gpu_hip_backend.libraries;
         !library && *name; name++)
        library = dlopen(*name, RTLD_LAZY);
    if (!library) {
        puts("skipped: no HIP runtime was found (libamdhip64-5)");
        return 77;
    }
    return cmocka_run_group_tests(tests, NULL, NULL);
}
