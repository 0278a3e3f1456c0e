# libfabric is loaded when first needed, so only its headers are used.
add_library(colld_fabric_headers INTERFACE)
target_include_directories(colld_fabric_headers SYSTEM INTERFACE ${FABRIC_INCLUDE_DIRS})

colld_layer(daemon/net USES proto)
colld_layer(daemon/net/interfaces USES daemon/net)
colld_layer(daemon/net/ofi USES daemon/net LINKS colld_fabric_headers ${CMAKE_DL_LIBS})
colld_layer(daemon/net/tcp USES daemon/net)
colld_layer(daemon/net/rails USES daemon/net/interfaces daemon/net/ofi daemon/net/tcp
            LINKS PkgConfig::HWLOC)
colld_layer(daemon/net/protocol USES daemon/net/rails LINKS PkgConfig::SODIUM PkgConfig::GCRYPT)
