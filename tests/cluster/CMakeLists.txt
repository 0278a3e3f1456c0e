add_executable(test-cluster-rank rank.c)
target_link_libraries(test-cluster-rank PRIVATE collclient colld_base)
add_executable(test-cluster-relay relay.c)
target_link_libraries(test-cluster-relay PRIVATE colld_proto colld_peer_protocol)
add_dependencies(test-cluster-rank colld colld-ctl example-elastic test-cluster-relay)

# `benchmark` beside these is run by hand.
foreach(name rendezvous trust namespaces launchers elastic)
  add_test(NAME cluster-${name}
           COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/${name}" "${PROJECT_BINARY_DIR}")
  set_tests_properties(cluster-${name} PROPERTIES LABELS e2e SKIP_RETURN_CODE 77 TIMEOUT 240)
endforeach()
