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

add_library(colld_faulty_verbs MODULE faulty_verbs.c "${PROJECT_SOURCE_DIR}/daemon/net/ofi/fabric.c")
target_compile_definitions(colld_faulty_verbs PRIVATE "FABRIC_LIBRARY=\"${pkgcfg_lib_FABRIC_fabric}\"")
target_link_libraries(colld_faulty_verbs PRIVATE colld_daemon_net colld_fabric_headers ${CMAKE_DL_LIBS})
set_target_properties(colld_faulty_verbs PROPERTIES OUTPUT_NAME fabric SUFFIX .so.1
                      LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/faulty-verbs")
add_dependencies(test-cluster-rank colld_faulty_verbs)

foreach(name rendezvous trust namespaces handicaps launchers slurm elastic quorum resume takeover two-jobs users)
  string(REPLACE "-" "_" file ${name})
  colld_shell_test(cluster-${name} test_${file}.sh)
endforeach()
