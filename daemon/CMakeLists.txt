# From the bottom up. docs/architecture.md says what each folder is for.

add_subdirectory(net)
colld_layer(daemon/config USES daemon/net/protocol plan proto/admin)
colld_layer(daemon/core USES daemon/config LINKS PkgConfig::UV PkgConfig::SYSTEMD PkgConfig::JANSSON)
colld_layer(daemon/device USES daemon/core gpu plan/executor)
colld_layer(daemon/engine USES daemon/device daemon/net/protocol plan/node)

if(MICROHTTPD_FOUND)
  colld_summarize(http "in: metrics, by libmicrohttpd ${MICROHTTPD_VERSION}")
  set(unused_http http_absent.c)
else()
  colld_summarize(http "out: for the setting metrics_listen, install libmicrohttpd-dev")
  set(unused_http http.c)
endif()
colld_layer(daemon ALSO daemon/cluster/conn daemon/cluster daemon/coordinator daemon/session daemon/comm daemon/ras
            daemon/ping daemon/telemetry USES daemon/engine LINKS colld_peer_protocol
            EXCLUDE main.c telemetry/${unused_http})
target_include_directories(colld_daemon SYSTEM PRIVATE ${MICROHTTPD_INCLUDE_DIRS})

add_executable(colld main.c)
target_link_libraries(colld PRIVATE colld_daemon)
install(TARGETS colld)
install(FILES config/colld.conf DESTINATION "${CMAKE_INSTALL_DATADIR}/colld")
