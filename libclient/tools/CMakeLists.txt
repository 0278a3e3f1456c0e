add_library(colld_program STATIC program.c)
target_link_libraries(colld_program PUBLIC colld_base)

add_executable(colld-run run/binding.c run/job.c run/main.c run/node.c run/options.c run/process.c)
target_link_libraries(colld-run PRIVATE colld_program PkgConfig::HWLOC)
install(TARGETS colld-run)
