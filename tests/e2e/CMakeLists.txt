if(NOT TARGET collclient)
  return()
endif()
add_subdirectory(../support support)

foreach(name collectives results huge requests communicators faults input resources)
  colld_test(e2e-${name} SOURCES ${name}.c LIBRARIES colld_harness LABEL e2e)
  add_dependencies(test-e2e-${name} colld)
endforeach()
