# cmake -DFILES=file;... -DALLOWED=folder;... -P CheckIncludes.cmake
#
# Fails if a file includes a header of the project's from any other folder. See Layers.cmake.
cmake_minimum_required(VERSION 3.22)
foreach(file IN LISTS FILES)
  file(STRINGS "${file}" lines REGEX "^#include \"[^\"]*/")
  foreach(line IN LISTS lines)
    string(REGEX MATCH "\"(([^\"]*)/[^/\"]*)\"" ignored "${line}")
    if(NOT CMAKE_MATCH_2 IN_LIST ALLOWED)
      message(SEND_ERROR "${file} includes ${CMAKE_MATCH_1}, but its layer does not use "
                         "${CMAKE_MATCH_2}. See cmake/Layers.cmake.")
    endif()
  endforeach()
endforeach()
