add_subdirectory(device)
add_subdirectory(net)
add_subdirectory(engine)
add_subdirectory(service)
add_subdirectory(ctl)

add_executable(colld main.c)
target_link_libraries(colld PRIVATE colld_service)
install(TARGETS colld)
