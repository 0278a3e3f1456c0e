add_library(colld_program STATIC program.c)
target_link_libraries(colld_program PUBLIC colld_base)

add_executable(colld-run run/binding.c run/job.c run/main.c run/node.c run/options.c run/process.c)
target_link_libraries(colld-run PRIVATE colld_key colld_program PkgConfig::HWLOC)
target_compile_definitions(colld-run PRIVATE "NCCL_FROM_BIN=\"${bin_to_lib}/colld/libnccl.so.2\"")
install(TARGETS colld-run)

# The data and the timing method need no collective library: scripts/compare builds peers on them.
add_library(colld_measure STATIC bench/measure.c bench/pattern.c)
target_link_libraries(colld_measure PUBLIC colld_program)

add_library(colld_experiment STATIC bench/experiment.c)
target_link_libraries(colld_experiment PUBLIC colld_table)

add_library(colld_bench OBJECT bench/bustle.c bench/ceiling.c bench/collective.c bench/main.c
                               bench/options.c bench/rank.c bench/report.c bench/trial.c bench/tune.c)
target_link_libraries(colld_bench PUBLIC colld_measure PkgConfig::JANSSON)
target_link_libraries(colld_bench PUBLIC collclient colld_gpu colld_experiment)
add_executable(colld-bench)
target_link_libraries(colld-bench PRIVATE colld_bench)
install(TARGETS colld-bench)
