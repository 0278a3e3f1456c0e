# libfabric is loaded when first needed, so only its headers are used.
add_library(colld_fabric_headers INTERFACE)
target_include_directories(colld_fabric_headers SYSTEM INTERFACE ${FABRIC_INCLUDE_DIRS})
colld_layer(daemon/net/protocol ALSO daemon/net daemon/net/ofi daemon/net/rails USES base
            LINKS colld_fabric_headers PkgConfig::HWLOC ${CMAKE_DL_LIBS})
