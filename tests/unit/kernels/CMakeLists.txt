add_library(colld_reference STATIC "${PROJECT_SOURCE_DIR}/tests/support/reference.c")
target_compile_options(colld_reference PRIVATE -O2 -ffp-contract=off)
target_link_libraries(colld_reference PUBLIC m)

add_library(colld_kernels_emulated STATIC emulated.c emulated_script.c)
target_compile_options(colld_kernels_emulated PRIVATE -O2 -g1 -fno-fast-math -ffp-contract=off)
if(COLLD_SANITIZE MATCHES "address")
  # As for the CPU variants, but alignment stays checked: a GPU would fault.
  target_compile_options(colld_kernels_emulated PRIVATE -O1 -fno-sanitize-address-use-after-scope
                         -fno-sanitize=null,object-size,pointer-overflow)
endif()
target_link_libraries(colld_kernels_emulated PRIVATE m Threads::Threads)

add_library(colld_kernel_suite STATIC fences.c suite_cases.c suite_conversions.c suite_jobs.c
            trial.c)
target_link_libraries(colld_kernel_suite PUBLIC colld_reference PkgConfig::CMOCKA)

colld_test(kernels-cpu SOURCES on_cpu.c LIBRARIES colld_kernel_suite colld_kernels_cpu colld_kernels_launch LABEL unit)

colld_test(kernels-emulated SOURCES on_emulator.c
           LIBRARIES colld_kernel_suite colld_kernels_emulated colld_kernels_cpu colld_kernels_launch Threads::Threads
           LABEL unit)
list(JOIN COLLD_GPU_ARCHITECTURES " " architectures)
target_compile_definitions(test-kernels-emulated PRIVATE "GPU_ARCHITECTURES=\"${architectures}\"")

colld_test(kernels-gpu SOURCES on_gpu.c LIBRARIES colld_kernel_suite colld_gpu colld_kernels_cpu colld_kernels_launch
           LABEL gpu)

add_executable(kernel-speed speed.c)
target_link_libraries(kernel-speed PRIVATE colld_kernels_cpu colld_kernels_launch colld_reference)
