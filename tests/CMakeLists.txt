# colld_test(NAME SOURCES ... [LIBRARIES ...] [LABEL label]) builds a CMocka program and registers
# it. Exit status 77 is reported as skipped.
function(colld_test name)
  cmake_parse_arguments(arg "" "LABEL" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(test-${name} ${arg_SOURCES})
  target_link_libraries(test-${name} PRIVATE ${arg_LIBRARIES} colld_base PkgConfig::CMOCKA m)
  add_test(NAME ${name} COMMAND test-${name})
  set_tests_properties(${name} PROPERTIES LABELS "${arg_LABEL}" SKIP_RETURN_CODE 77 TIMEOUT 240)
endfunction()

add_subdirectory(unit)
add_subdirectory(driver)
add_subdirectory(sim)
add_subdirectory(e2e)
add_subdirectory(cluster)
add_subdirectory(service)
add_subdirectory(gpu)
add_subdirectory(nccl)
add_subdirectory(fuzz)
