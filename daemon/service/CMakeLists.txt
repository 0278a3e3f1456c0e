add_library(colld_service STATIC
  address.c communicator.c conference.c connection.c coordinator.c dialer.c gathering.c listener.c
  log.c membership.c memory.c peer.c service.c session.c stall.c status.c topology.c uplink.c)
target_link_libraries(colld_service PUBLIC colld_engine colld_peer_protocol PkgConfig::UV
                                           PkgConfig::SYSTEMD PkgConfig::JANSSON PkgConfig::HWLOC)
