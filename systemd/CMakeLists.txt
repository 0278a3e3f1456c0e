# systemd looks under lib/, whatever the platform's library folder is called.
set(COLLD_UNIT_DIR lib/systemd/system CACHE STRING "Where the systemd units go")
set(COLLD_SYSUSERS_DIR lib/sysusers.d CACHE STRING "Where the sysusers file goes")

install(FILES colld.socket colld-admin.socket DESTINATION "${COLLD_UNIT_DIR}")
install(FILES colld.sysusers DESTINATION "${COLLD_SYSUSERS_DIR}" RENAME colld.conf)
install(SCRIPT InstallService.cmake
        CODE "colld_install_service([[${CMAKE_CURRENT_SOURCE_DIR}/colld.service.in]]
                                    [[${CMAKE_INSTALL_BINDIR}]] [[${COLLD_UNIT_DIR}]])")
