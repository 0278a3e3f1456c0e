# From the bottom up. docs/architecture.md says what each folder is for.
if(BUILD_TESTING)
  add_compile_options(-g2) # scripts/check-abi reads the library's types
endif()
colld_layer(libclient/client USES gpu proto)
colld_layer(libclient/stack USES libclient/client)
colld_layer(libclient/memory USES libclient/client)
colld_layer(libclient/comm USES libclient/memory plan/node)
colld_layer(libclient/queue USES libclient/comm)
colld_layer(libclient/call USES libclient/queue plan/gpu)
colld_layer(libclient/gpu USES libclient/call)
colld_layer(libclient/p2p USES libclient/gpu)
colld_layer(libclient/proxy USES libclient/gpu)
colld_layer(libclient/direct USES libclient/p2p libclient/proxy)
colld_layer(libclient/progress USES libclient/direct)
colld_layer(libclient/stream USES libclient/progress)
colld_layer(libclient/api USES libclient/stream)
colld_layer(libclient/join USES libclient/api libclient/stack)
colld_layer(libclient/experts USES libclient/join)

add_library(collclient SHARED)
foreach(layer client stack memory comm queue call gpu p2p proxy direct progress stream api join
              experts)
  target_sources(collclient PRIVATE $<TARGET_OBJECTS:colld_libclient_${layer}>)
endforeach()
add_library(collclient::collclient ALIAS collclient)
target_include_directories(collclient INTERFACE "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_link_libraries(collclient PRIVATE colld_gpu colld_plan_node colld_plan_gpu colld_proto)
# nodelete: the driver may call into the library for as long as a captured graph lives.
set(exports "${CMAKE_CURRENT_SOURCE_DIR}/collclient.map")
target_link_options(collclient PRIVATE "LINKER:--version-script=${exports}"
                    LINKER:-z,nodelete,-Bsymbolic-functions)
set_target_properties(collclient PROPERTIES VERSION 1.0.0 SOVERSION 1 LINK_DEPENDS "${exports}"
                      PUBLIC_HEADER "${PROJECT_SOURCE_DIR}/include/collclient.h")

install(TARGETS collclient EXPORT collclient)
set(package_directory "${CMAKE_INSTALL_LIBDIR}/cmake/collclient")
install(EXPORT collclient FILE collclientConfig.cmake NAMESPACE collclient::
        DESTINATION "${package_directory}")
include(CMakePackageConfigHelpers)
write_basic_package_version_file(collclientConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/collclientConfigVersion.cmake"
        DESTINATION "${package_directory}")

file(RELATIVE_PATH lib_to_include "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file(collclient.pc.in collclient.pc @ONLY)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/collclient.pc"
        DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")

add_subdirectory(nccl)
