colld_test(ctl SOURCES test_ctl.c canned.c LIBRARIES colld_shell colld_proto PkgConfig::JANSSON
           LABEL e2e)
target_compile_definitions(test-ctl PRIVATE SIMULATED_DIR="${PROJECT_BINARY_DIR}/simulated")
add_dependencies(test-ctl colld colld-bench colld-ctl colld-run colld_simulated_cuda colld_simulated_hip)

colld_test(diagnosis SOURCES test_diagnosis.c LIBRARIES colld_cli_ctl_doctor LABEL unit)
colld_test(doctor SOURCES test_doctor.c LIBRARIES colld_harness LABEL e2e)
add_dependencies(test-doctor colld colld-ctl)

colld_test(selftest SOURCES test_selftest.c LIBRARIES colld_shell colld_kernels_cpu colld_kernels_launch PkgConfig::JANSSON
           LABEL simulated)
add_dependencies(test-selftest colld-ctl)
colld_test_simulated(selftest)
add_dependencies(test-selftest colld_simulated_cuda colld_simulated_hip)
target_compile_definitions(test-selftest PRIVATE
                           "SIMULATED_HIP=\"$<TARGET_FILE:colld_simulated_hip>\"")

add_executable(test-ctl-rank rank.c)
target_link_libraries(test-ctl-rank PRIVATE collclient colld_base)
add_dependencies(test-ctl-rank colld colld-ctl)
foreach(name jobs links)
  colld_shell_test(ctl-${name} test_${name}.sh)
endforeach()
