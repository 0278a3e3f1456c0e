add_library(colld_address STATIC address.c)
target_link_libraries(colld_address PUBLIC colld_base)

add_library(colld_service STATIC
  communicator.c conference.c connection.c coordinator.c council.c petition.c dialer.c echo.c gathering.c
  listener.c log.c membership.c memory.c network.c nic.c peer.c ping.c probe.c seal.c service.c
  session.c stall.c status.c topology.c uplink.c)
target_link_libraries(colld_service PUBLIC colld_config colld_engine colld_peer_protocol
  PkgConfig::UV PkgConfig::SYSTEMD PkgConfig::JANSSON PkgConfig::HWLOC)
