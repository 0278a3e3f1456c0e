# What pip builds and installs, as the component "python". See pyproject.toml.
add_custom_target(wheel-files)

# A wheel holds no symbolic links, so each file goes in once, under the name that it is loaded by.
function(colld_wheel_file target folder name)
  add_dependencies(wheel-files ${target})
  install(PROGRAMS $<TARGET_FILE:${target}> DESTINATION colld/${folder} RENAME ${name}
          COMPONENT python)
endfunction()

colld_wheel_file(collclient . libcollclient.so.1)
colld_wheel_file(colld_nccl colld libnccl.so.2)
colld_wheel_file(colld_rccl colld librccl.so.1)
if(COLLD_CLIENT_ONLY)
  return()
endif()
foreach(program colld colld-bench colld-ctl colld-run)
  colld_wheel_file(${program} bin ${program})
endforeach()

# The daemon loads libfabric at run time, which auditwheel cannot see. This empty library links to
# it, so that auditwheel brings it along.
file(CONFIGURE OUTPUT empty.c CONTENT "typedef int nothing;\n")
add_library(colld-fabric SHARED "${CMAKE_CURRENT_BINARY_DIR}/empty.c")
target_link_libraries(colld-fabric PRIVATE -Wl,--no-as-needed PkgConfig::FABRIC)
target_compile_definitions(colld_daemon_net_ofi PRIVATE FABRIC_FALLBACK="libcolld-fabric.so")
colld_wheel_file(colld-fabric . libcolld-fabric.so)
