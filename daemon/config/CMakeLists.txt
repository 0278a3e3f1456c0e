add_library(colld_key STATIC key.c)
target_link_libraries(colld_key PUBLIC colld_base PkgConfig::SODIUM)

add_library(colld_config STATIC config.c file.c ports.c problems.c setting.c syntax.c)
target_link_libraries(colld_config PUBLIC colld_key colld_address colld_table PRIVATE colld_net)

install(FILES colld.conf DESTINATION "${CMAKE_INSTALL_DATADIR}/colld")
