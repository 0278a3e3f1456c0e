colld_test(doctor SOURCES doctor.c LIBRARIES colld_harness LABEL e2e)
add_dependencies(test-doctor colld colld-ctl)

add_executable(test-chaos chaos.c cluster.c player.c pool.c round.c)
target_link_libraries(test-chaos PRIVATE colld_harness m)
add_dependencies(test-chaos colld colld-ctl test-cluster-rank)

# `benchmark` beside these is run by hand.
foreach(name chaos stalls)
  add_test(NAME ${name} COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/${name}" "${PROJECT_BINARY_DIR}")
  set_tests_properties(${name} PROPERTIES LABELS e2e SKIP_RETURN_CODE 77 TIMEOUT 240)
endforeach()
