colld_test(measure SOURCES test_measure.c LIBRARIES colld_cli_bench_method colld_reference LABEL unit)
colld_test(experiment SOURCES test_experiment.c LIBRARIES colld_cli_bench LABEL unit)

colld_test(bench SOURCES test_bench.c LIBRARIES colld_shell PkgConfig::JANSSON LABEL e2e)
target_compile_definitions(test-bench PRIVATE SIMULATED_DIR="${PROJECT_BINARY_DIR}/simulated")

add_executable(test-faulty-bench faulty_allreduce.c "${PROJECT_SOURCE_DIR}/cli/bench/main.c")
target_link_libraries(test-faulty-bench PRIVATE colld_cli_bench)
target_link_options(test-faulty-bench PRIVATE LINKER:--wrap=coll_allreduce)

add_dependencies(test-bench colld colld-run colld-bench test-faulty-bench colld_simulated_cuda)
