# Runs at install time, since `cmake --install --prefix` can move the daemon after configuration.
# It writes straight to the destination: an install as root must leave nothing in the build tree.
function(colld_install_service template bin_dir unit_dir)
  get_filename_component(prefix "${CMAKE_INSTALL_PREFIX}/" ABSOLUTE)
  get_filename_component(colld_path "${bin_dir}/colld" ABSOLUTE BASE_DIR "${prefix}")
  get_filename_component(unit "${unit_dir}/colld.service" ABSOLUTE BASE_DIR "${prefix}")
  string(REPLACE "%" "%%" colld_path "${colld_path}")
  message(STATUS "Installing: $ENV{DESTDIR}${unit}")
  configure_file("${template}" "$ENV{DESTDIR}${unit}" @ONLY NO_SOURCE_PERMISSIONS)
  set(CMAKE_INSTALL_MANIFEST_FILES ${CMAKE_INSTALL_MANIFEST_FILES} "${unit}" PARENT_SCOPE)
endfunction()
