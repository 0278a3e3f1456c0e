add_library(colld_address STATIC address.c)
target_link_libraries(colld_address PUBLIC colld_base)

add_library(colld_exposition STATIC exposition.c)
target_link_libraries(colld_exposition PUBLIC PkgConfig::JANSSON)

add_library(colld_service STATIC
  abort.c
  archive.c
  chart.c
  claim.c
  communicator.c
  conference.c
  connection.c
  coordinator.c
  council.c
  dialer.c
  drain.c
  echo.c
  egress.c
  examination.c
  gathering.c
  inquiry.c
  journal.c
  listener.c
  log.c
  membership.c
  memory.c
  metrics.c
  network.c
  nic.c
  owner.c
  peer.c
  petition.c
  ping.c
  probe.c
  restart.c
  seal.c
  service.c
  session.c
  stall.c
  status.c
  successor.c
  supervision.c
  topology.c
  trace.c
  uplink.c)
target_link_libraries(colld_service PUBLIC
  colld_config colld_engine colld_exposition colld_peer_protocol
  PkgConfig::UV PkgConfig::SYSTEMD PkgConfig::JANSSON PkgConfig::HWLOC)

if(MICROHTTPD_FOUND)
  colld_summarize(http "in: metrics, by libmicrohttpd ${MICROHTTPD_VERSION}")
  target_sources(colld_service PRIVATE http.c)
  target_include_directories(colld_service SYSTEM PRIVATE ${MICROHTTPD_INCLUDE_DIRS})
  target_link_libraries(colld_service PRIVATE ${CMAKE_DL_LIBS})
else()
  colld_summarize(http "out: for the setting metrics_listen, install libmicrohttpd-dev")
  target_sources(colld_service PRIVATE http_absent.c)
endif()
