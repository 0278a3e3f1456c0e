# Each source folder is a layer, and may use only the layers that it names, and those beneath them.
# A layer must be declared before it is named, so dependencies cannot form a circle. The build
# checks both ways to break the rule: an #include, and a call to a function of a higher layer.

# colld_layer(FOLDER [USES folder...] [LINKS library...] [EXCLUDE file...])
#
# FOLDER is relative to the top of the tree. Its C files, but for those excluded, become the static
# library colld_FOLDER, with _ for /.
function(colld_layer folder)
  cmake_parse_arguments(arg "" "" "USES;LINKS;EXCLUDE" ${ARGN})
  string(REPLACE "/" "_" target "colld_${folder}")
  set(beneath "${folder}")
  foreach(used IN LISTS arg_USES)
    get_property(more GLOBAL PROPERTY "COLLD_BENEATH_${used}")
    if(NOT more)
      message(FATAL_ERROR "${folder} uses ${used}, which is no layer, or is declared after it")
    elseif("${folder} ${used}" MATCHES "^daemon.* libclient")
      message(FATAL_ERROR "${folder} uses ${used}: what both sides need belongs in proto or base")
    endif()
    list(APPEND beneath ${more})
    string(REPLACE "/" "_" library "colld_${used}")
    list(APPEND arg_LINKS ${library})
  endforeach()
  list(REMOVE_DUPLICATES beneath)
  set_property(GLOBAL PROPERTY "COLLD_BENEATH_${folder}" ${beneath})

  file(GLOB files CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/${folder}/*.[ch]")
  set(sources ${files})
  list(FILTER sources INCLUDE REGEX "\\.c$")
  list(TRANSFORM arg_EXCLUDE PREPEND "${PROJECT_SOURCE_DIR}/${folder}/")
  list(REMOVE_ITEM sources ${arg_EXCLUDE})
  if(sources)
    add_library(${target} STATIC ${sources})
    target_link_libraries(${target} PUBLIC ${arg_LINKS})
    colld_check_calls(${target} ${arg_LINKS})
  else()
    add_library(${target} INTERFACE)
    target_link_libraries(${target} INTERFACE ${arg_LINKS})
  endif()
  colld_check_includes(${target} "${files}" "${beneath}")
endfunction()

function(colld_check_includes target files allowed)
  set(script "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/CheckIncludes.cmake")
  add_custom_command(
    OUTPUT ${target}.checked
    COMMAND "${CMAKE_COMMAND}" "-DFILES=${files}" "-DALLOWED=${allowed}" -P "${script}"
    COMMAND "${CMAKE_COMMAND}" -E touch ${target}.checked
    DEPENDS ${files} "${script}"
    COMMENT "Checking the includes of ${target}"
    VERBATIM)
  add_custom_target(${target}_includes ALL DEPENDS ${target}.checked)
endfunction()

# Links the layer with nothing but what it uses. Sanitizers leave symbols of their own undefined.
function(colld_check_calls target)
  if(NOT BUILD_TESTING OR COLLD_SANITIZE)
    return()
  endif()
  add_library(${target}_calls MODULE $<TARGET_OBJECTS:${target}>)
  target_link_libraries(${target}_calls PRIVATE ${ARGN})
  target_link_options(${target}_calls PRIVATE LINKER:-z,defs,--strip-all)
  set_target_properties(${target}_calls PROPERTIES LINKER_LANGUAGE C
                        LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/layers")
endfunction()
