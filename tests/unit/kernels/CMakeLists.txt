add_library(colld_reference STATIC "${PROJECT_SOURCE_DIR}/tests/support/reference.c")
target_compile_options(colld_reference PRIVATE -O2 -ffp-contract=off)
target_link_libraries(colld_reference PUBLIC m)
