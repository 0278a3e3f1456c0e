add_library(colld_net STATIC
  channel.c inbox.c item.c net.c note.c outbox.c path.c peer.c piece.c random.c route.c table.c wire.c
  fabric.c interface.c interface_list.c listener.c locality.c provider.c rails.c
  connected.c connected_io.c
  bulk.c connectionless.c messages.c station.c)
# libfabric is loaded when first needed, so only its headers are used here.
target_include_directories(colld_net SYSTEM PUBLIC ${FABRIC_INCLUDE_DIRS})
target_link_libraries(colld_net PUBLIC colld_base
                      PRIVATE ${CMAKE_DL_LIBS} PkgConfig::HWLOC Threads::Threads)
