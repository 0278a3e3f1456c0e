add_library(colld_net_harness STATIC harness.c)
target_link_libraries(colld_net_harness PUBLIC colld_net PkgConfig::CMOCKA)

foreach(topic transfers faults protocol)
  colld_test(net-${topic} SOURCES ${topic}.c LIBRARIES colld_net_harness LABEL unit)
endforeach()
