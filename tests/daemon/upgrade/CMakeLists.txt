# A later release, made cheaply: these two files come first in the link, and so take the place of
# the libraries' own. One has the next protocol numbers, and the other another layout of the shm
# segment.
set(source "${PROJECT_SOURCE_DIR}/proto/shm.c")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${source}")
file(READ "${source}" text)
string(REGEX REPLACE "#define SECTION ([^\n]*)" "#define SECTION (2 * \\1)" later_text "${text}")
if(later_text STREQUAL text)
  message(FATAL_ERROR "${source} no longer defines SECTION, so the layouts would not differ")
endif()
file(CONFIGURE OUTPUT later_shm.c CONTENT "@later_text@" @ONLY)
add_library(later_release OBJECT later_release.c "${CMAKE_CURRENT_BINARY_DIR}/later_shm.c")
target_link_libraries(later_release PUBLIC colld_proto)

add_executable(test-later-colld "${PROJECT_SOURCE_DIR}/daemon/main.c")
target_link_libraries(test-later-colld PRIVATE later_release colld_daemon)

add_executable(test-upgrade-rank rank.c)
target_link_libraries(test-upgrade-rank PRIVATE collclient colld_base)
add_executable(test-later-rank rank.c)
target_link_libraries(test-later-rank PRIVATE later_release colld_libclient_join)

foreach(name node cluster faults)
  colld_shell_test(upgrade-${name} test_${name}.sh)
  set_tests_properties(upgrade-${name} PROPERTIES ENVIRONMENT "HAS_HTTP=${MICROHTTPD_FOUND}")
endforeach()
