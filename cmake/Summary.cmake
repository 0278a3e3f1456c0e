# What configuring put in and left out, printed in one place at the end.

# Adds a line: a part's name, and "in: what" or "out: why; what to do".
function(colld_summarize part text)
  string(LENGTH "${part}" length)
  math(EXPR padding "10 - ${length}")
  if(padding LESS 1)
    set(padding 1)
  endif()
  string(REPEAT " " ${padding} spaces)
  set_property(GLOBAL APPEND_STRING PROPERTY COLLD_SUMMARY "\n     ${part}${spaces}${text}")
endfunction()

function(colld_print_summary)
  if(BUILD_TESTING)
    colld_summarize(tests "in")
  else()
    colld_summarize(tests "out: BUILD_TESTING is OFF")
  endif()
  get_property(lines GLOBAL PROPERTY COLLD_SUMMARY)
  message(STATUS "colld ${PROJECT_VERSION} (${CMAKE_BUILD_TYPE}), by ${CMAKE_C_COMPILER_ID} "
                 "${CMAKE_C_COMPILER_VERSION}, for ${CMAKE_INSTALL_PREFIX}:" "${lines}")
endfunction()
