add_library(colld_net STATIC
  channel.c inbox.c item.c net.c note.c outbox.c peer.c random.c table.c wire.c
  connected.c connected_io.c fabric.c listener.c)
# libfabric is loaded when first needed, so only its headers are used here.
target_include_directories(colld_net SYSTEM PRIVATE ${FABRIC_INCLUDE_DIRS})
target_link_libraries(colld_net PUBLIC colld_base PRIVATE ${CMAKE_DL_LIBS})
