add_subdirectory(../support support)

function(colld_e2e_test name)
  colld_test(e2e-${name} SOURCES ${name}.c ${ARGN} LIBRARIES colld_harness LABEL e2e)
  add_dependencies(test-e2e-${name} colld)
endfunction()

foreach(name collectives results huge requests communicators recovery aftermath loans faults
        input resources warm)
  colld_e2e_test(${name})
endforeach()
colld_e2e_test(protocol raw.c)
colld_e2e_test(board raw.c)
