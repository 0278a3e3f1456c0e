add_library(colld_reference STATIC reference.c)
target_compile_options(colld_reference PRIVATE -O2 -ffp-contract=off)
target_link_libraries(colld_reference PUBLIC m)

add_library(colld_harness STATIC buffer.c check.c contents.c ctl.c daemon.c expect.c job.c layer.c
                                 layers.c process.c rank.c recipe.c results.c suite.c sweep.c trial.c)
set_property(SOURCE layer.c PROPERTY COMPILE_OPTIONS -ffp-contract=off)
target_link_libraries(colld_harness PUBLIC collclient colld_proto colld_reference
                                           PkgConfig::JANSSON Threads::Threads)
if(COLLD_SANITIZE)
  target_compile_definitions(colld_harness PUBLIC COLLD_SANITIZED)
endif()

add_library(colld_shell STATIC shell.c "${PROJECT_SOURCE_DIR}/cli/run/process.c")
target_compile_definitions(colld_shell PRIVATE BIN_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
target_link_libraries(colld_shell PUBLIC colld_base PkgConfig::CMOCKA)

add_subdirectory(simulated_gpu)
