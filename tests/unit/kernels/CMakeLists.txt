add_library(colld_reference STATIC "${PROJECT_SOURCE_DIR}/tests/support/reference.c")
target_compile_options(colld_reference PRIVATE -O2 -ffp-contract=off)
target_link_libraries(colld_reference PUBLIC m)

add_library(colld_kernels_emulated STATIC emulated.c)
target_compile_options(colld_kernels_emulated PRIVATE -O2 -g1 -fno-fast-math -ffp-contract=off)
target_link_libraries(colld_kernels_emulated PRIVATE m)
