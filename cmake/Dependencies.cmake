# Finds the libraries that colld builds on. A missing one is an error that names its Debian package.
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)

function(colld_require name module package)
  pkg_check_modules(${name} QUIET IMPORTED_TARGET GLOBAL ${module})
  if(NOT ${name}_FOUND)
    message(FATAL_ERROR "${module} was not found: install ${package}")
  endif()
endfunction()

colld_require(PROTOBUF_C libprotobuf-c libprotobuf-c-dev)
if(NOT COLLD_CLIENT_ONLY)
  colld_require(UV libuv libuv1-dev)
  colld_require(FABRIC libfabric libfabric-dev)
  colld_require(SYSTEMD libsystemd libsystemd-dev)
  colld_require(HWLOC hwloc libhwloc-dev)
  colld_require(JANSSON jansson libjansson-dev)
  colld_require(SODIUM libsodium libsodium-dev)
  pkg_check_modules(MICROHTTPD QUIET libmicrohttpd>=0.9.71) # optional, and loaded at run time
endif()
if(BUILD_TESTING)
  colld_require(CMOCKA cmocka "libcmocka-dev, or configure with -DBUILD_TESTING=OFF")
endif()

find_program(PROTOC_C protoc-c)
if(NOT PROTOC_C)
  message(FATAL_ERROR "protoc-c was not found: install protobuf-c-compiler")
endif()
