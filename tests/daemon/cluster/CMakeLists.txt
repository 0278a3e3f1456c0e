add_executable(test-cluster-rank rank.c)
target_link_libraries(test-cluster-rank PRIVATE collclient colld_base)
add_executable(test-cluster-survivor survivor.c)
target_link_libraries(test-cluster-survivor PRIVATE collclient)
add_executable(test-cluster-relay relay.c)
target_link_libraries(test-cluster-relay PRIVATE colld_proto colld_peer_protocol)
add_dependencies(test-cluster-rank colld colld-ctl colld-run example-elastic test-cluster-relay
                 test-cluster-survivor)

# Slurm's daemons load this, and they have no sanitizer's runtime.
add_library(test-cluster-groups MODULE groups.c)
target_compile_options(test-cluster-groups PRIVATE -fno-sanitize=all)
target_link_options(test-cluster-groups PRIVATE -fno-sanitize=all)
set_target_properties(test-cluster-groups PROPERTIES PREFIX ""
                      LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
add_dependencies(test-cluster-rank test-cluster-groups)

foreach(name rendezvous trust namespaces launchers slurm elastic quorum two-jobs users)
  string(REPLACE "-" "_" file ${name})
  colld_shell_test(cluster-${name} test_${file}.sh)
endforeach()
