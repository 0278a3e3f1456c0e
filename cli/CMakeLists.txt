colld_layer(cli/ctl/common USES proto/admin)
colld_layer(cli/ctl/commands USES cli/ctl/common)
colld_layer(cli/ctl/doctor USES cli/ctl/common)
colld_layer(cli/ctl/selftest USES cli/ctl/common gpu kernels/cpu plan/gpu)
colld_layer(cli/ctl USES cli/ctl/commands cli/ctl/doctor cli/ctl/selftest EXCLUDE main.c)

colld_layer(cli/run USES daemon/config LINKS PkgConfig::HWLOC EXCLUDE main.c)
target_compile_definitions(colld_cli_run PRIVATE
                           "NCCL_FROM_BIN=\"${bin_to_lib}/colld/libnccl.so.2\"")

colld_layer(cli/bench/method USES base LINKS collclient)
colld_layer(cli/bench USES cli/bench/method gpu plan proto LINKS PkgConfig::JANSSON EXCLUDE main.c)

foreach(name bench ctl run)
  add_executable(colld-${name} ${name}/main.c)
  target_link_libraries(colld-${name} PRIVATE colld_cli_${name})
  install(TARGETS colld-${name})
endforeach()
