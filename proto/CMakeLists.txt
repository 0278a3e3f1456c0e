set(generated "${PROJECT_BINARY_DIR}/generated/proto")
file(MAKE_DIRECTORY "${generated}")

# Each is a separate library: clients carry only their own.
foreach(name client peer history sibling)
  add_custom_command(
    OUTPUT "${generated}/${name}.pb-c.c" "${generated}/${name}.pb-c.h"
    COMMAND "${PROTOC_C}" "--c_out=${generated}" ${name}.proto
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    DEPENDS ${name}.proto
    VERBATIM)
  add_library(colld_${name}_protocol STATIC "${generated}/${name}.pb-c.c")
  target_include_directories(colld_${name}_protocol SYSTEM PUBLIC "${PROJECT_BINARY_DIR}/generated")
  target_link_libraries(colld_${name}_protocol PUBLIC PkgConfig::PROTOBUF_C)
endforeach()

colld_layer(proto/collective USES base)
colld_layer(proto USES proto/collective LINKS colld_client_protocol)
if(NOT COLLD_CLIENT_ONLY)
  colld_layer(proto/admin USES proto LINKS PkgConfig::JANSSON PkgConfig::SODIUM)
endif()
