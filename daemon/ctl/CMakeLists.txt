add_library(colld_ctl_output STATIC output.c table.c)
target_link_libraries(colld_ctl_output PUBLIC colld_base PkgConfig::JANSSON)

add_executable(colld-ctl command.c keygen.c main.c ping.c status.c topology.c topology_dot.c)
target_link_libraries(colld-ctl PRIVATE colld_ctl_output colld_key colld_program colld_proto)
target_sources(colld-ctl PRIVATE selftest.c selftest_arithmetic.c selftest_gpu.c)
target_link_libraries(colld-ctl PRIVATE colld_gpu)
install(TARGETS colld-ctl)
