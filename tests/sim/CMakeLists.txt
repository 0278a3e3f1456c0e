add_library(colld_simulator STATIC backend.c buffers.c contract.c expect.c memory.c mutation.c
                                   network.c order.c rules.c scenario.c setup.c simulator.c term.c
                                   world.c)
target_link_libraries(colld_simulator PUBLIC colld_plan PkgConfig::CMOCKA)

foreach(name direct large mutation node)
  colld_test(sim-${name} SOURCES test_${name}.c LIBRARIES colld_simulator LABEL sim)
endforeach()
