add_library(colld_simulator STATIC arrival.c backend.c buffers.c contract.c expect.c memory.c mutation.c
                                   network.c order.c rules.c scenario.c setup.c simulator.c term.c
                                   world.c)
target_link_libraries(colld_simulator PUBLIC colld_plan_node colld_plan_executor colld_proto PkgConfig::CMOCKA)

foreach(name direct large method mutation node)
  colld_test(plan-${name} SOURCES test_${name}.c LIBRARIES colld_simulator LABEL sim)
endforeach()

add_library(colld_cost STATIC cost.c)
target_link_libraries(colld_cost PUBLIC colld_plan_node colld_plan_executor colld_proto)
colld_test(plan-cost SOURCES test_cost.c LIBRARIES colld_cost LABEL sim)

colld_test(placement SOURCES test_placement.c LIBRARIES colld_plan_node LABEL unit)
