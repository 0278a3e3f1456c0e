colld_test(measure SOURCES test_measure.c LIBRARIES colld_cli_bench colld_reference LABEL unit)
colld_test(experiment SOURCES test_experiment.c LIBRARIES colld_cli_bench LABEL unit)

add_library(colld_shell STATIC shell.c "${PROJECT_SOURCE_DIR}/cli/run/process.c")
target_compile_definitions(colld_shell PRIVATE BIN_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
target_link_libraries(colld_shell PUBLIC colld_base PkgConfig::CMOCKA)

colld_test(run SOURCES test_run.c LIBRARIES colld_shell LABEL e2e)
colld_test(bench SOURCES test_bench.c LIBRARIES colld_shell PkgConfig::JANSSON LABEL e2e)
target_compile_definitions(test-bench PRIVATE SIMULATED_DIR="${PROJECT_BINARY_DIR}/simulated")

add_executable(test-faulty-bench faulty_allreduce.c "${PROJECT_SOURCE_DIR}/cli/bench/main.c")
target_link_libraries(test-faulty-bench PRIVATE colld_cli_bench)
target_link_options(test-faulty-bench PRIVATE LINKER:--wrap=coll_allreduce)

add_dependencies(test-run colld colld-run colld_nccl example-allreduce)
add_dependencies(test-bench colld colld-run colld-bench test-faulty-bench colld_simulated_cuda)
