add_library(colld_ctl_output STATIC output.c table.c)
target_link_libraries(colld_ctl_output PUBLIC colld_base PkgConfig::JANSSON)

add_library(colld_diagnosis STATIC diagnosis.c diagnosis_waits.c ward.c)
target_link_libraries(colld_diagnosis PUBLIC colld_ctl_output)

add_executable(colld-ctl command.c drain.c keygen.c main.c metrics.c ping.c status.c top.c
  topology.c topology_dot.c trace.c)
target_link_libraries(colld-ctl PRIVATE colld_ctl_output colld_exposition colld_key colld_program
  colld_proto)
target_sources(colld-ctl PRIVATE selftest.c selftest_arithmetic.c selftest_gpu.c)
target_link_libraries(colld-ctl PRIVATE colld_gpu)
target_sources(colld-ctl PRIVATE abort.c doctor.c history.c)
target_link_libraries(colld-ctl PRIVATE colld_diagnosis)
install(TARGETS colld-ctl)
