add_library(colld_kernel_suite STATIC fences.c suite_cases.c suite_conversions.c suite_jobs.c
            trial.c)
target_link_libraries(colld_kernel_suite PUBLIC colld_reference PkgConfig::CMOCKA)

colld_test(kernels-cpu SOURCES test_cpu.c LIBRARIES colld_kernel_suite colld_kernels_cpu colld_kernels_launch LABEL unit)

colld_test(kernels-emulated SOURCES test_emulated.c
           LIBRARIES colld_kernel_suite colld_kernels_emulated colld_kernels_cpu colld_kernels_launch Threads::Threads
           LABEL unit)
list(JOIN COLLD_GPU_ARCHITECTURES " " architectures)
target_compile_definitions(test-kernels-emulated PRIVATE "GPU_ARCHITECTURES=\"${architectures}\"")

colld_test(kernels-gpu SOURCES test_gpu.c LIBRARIES colld_kernel_suite colld_gpu colld_kernels_cpu colld_kernels_launch
           LABEL gpu)

add_library(colld_direct_node STATIC direct_node.c)
target_link_libraries(colld_direct_node PUBLIC colld_kernels_emulated colld_plan_gpu PkgConfig::CMOCKA
                      Threads::Threads)

colld_test(kernels-direct SOURCES test_direct.c LIBRARIES colld_direct_node LABEL unit)
colld_test(kernels-leases SOURCES test_leases.c LIBRARIES colld_direct_node LABEL unit)
