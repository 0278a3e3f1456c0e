foreach(name collectives results huge requests communicators recovery after-error leases faults
        input resources warm labels)
  string(REPLACE "-" "_" file ${name})
  colld_test(host-${name} SOURCES test_${file}.c LIBRARIES colld_harness LABEL e2e)
  add_dependencies(test-host-${name} colld)
endforeach()

colld_test(adaptive-copy
           SOURCES test_adaptive_copy.c "${PROJECT_SOURCE_DIR}/libclient/queue/adaptive_copy.c"
           LIBRARIES colld_kernels_cpu LABEL unit)
