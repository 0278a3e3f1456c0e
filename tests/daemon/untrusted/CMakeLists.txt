foreach(name protocol shm)
  colld_test(untrusted-${name} SOURCES test_${name}.c raw_client.c LIBRARIES colld_harness LABEL e2e)
  add_dependencies(test-untrusted-${name} colld)
endforeach()
