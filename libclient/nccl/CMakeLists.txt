colld_layer(libclient/nccl USES gpu proto LINKS collclient)
colld_layer(libclient/nccl/comm USES libclient/nccl)
colld_layer(libclient/nccl/api USES libclient/nccl/comm)

# One library under NCCL's name and RCCL's, in a folder where no loader finds it by accident.
function(colld_compatible_library name version)
  add_library(colld_${name} SHARED $<TARGET_OBJECTS:colld_libclient_nccl>
              $<TARGET_OBJECTS:colld_libclient_nccl_comm>
              $<TARGET_OBJECTS:colld_libclient_nccl_api>)
  target_link_libraries(colld_${name} PRIVATE collclient colld_gpu)
  # nodelete: a non-blocking join may outlast its communicator.
  target_link_options(colld_${name} PRIVATE LINKER:-z,nodelete,-Bsymbolic-functions)
  set_target_properties(colld_${name} PROPERTIES OUTPUT_NAME ${name} SOVERSION ${version}
                        LIBRARY_OUTPUT_DIRECTORY "${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/colld"
                        INSTALL_RPATH "$ORIGIN/..")
  install(TARGETS colld_${name} LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}/colld")
endfunction()

colld_compatible_library(nccl 2)
colld_compatible_library(rccl 1)
