add_executable(test-compare-peer lone_backend.c "${PROJECT_SOURCE_DIR}/benchmarks/peers/driver.c")
target_link_libraries(test-compare-peer PRIVATE colld_cli_bench_method)
add_dependencies(test-compare-peer colld colld-run colld-bench colld_simulated_cuda)
colld_shell_test(compare run)
