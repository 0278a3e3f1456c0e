# Finds out which CPU variants and GPU modules can be built, and tells the summary.
#
# For the rest of the tree, in the cache:
#   COLLD_HAVE_CUDA, COLLD_HAVE_HIP   ON where that vendor's kernels are built
#   COLLD_GPU_ARCHITECTURES           the modules, such as "ptx;gfx900;gfx90a"
#   COLLD_CPU_VARIANTS                such as "avx512;avx2;portable"
include(CheckCSourceCompiles)
include(CMakePushCheckState)

set(COLLD_CUDA AUTO CACHE STRING "Build kernels for NVIDIA GPUs: AUTO, ON or OFF")
set(COLLD_HIP AUTO CACHE STRING "Build kernels for AMD GPUs: AUTO, ON or OFF")
set_property(CACHE COLLD_CUDA COLLD_HIP PROPERTY STRINGS AUTO ON OFF)
set(COLLD_GPU_CLANG "" CACHE STRING "clang 19 or newer for the GPU kernels, instead of the newest")
set(COLLD_CUDA_ARCHITECTURES "" CACHE STRING "NVIDIA architectures to assemble with ptxas, such as sm_90")
set(usual_architectures gfx900 gfx90a gfx942 gfx950 gfx1030 gfx1100 gfx1201)
set(COLLD_HIP_ARCHITECTURES "${usual_architectures}" CACHE STRING "AMD architectures to build")

# --- CPU ---

# The arithmetic contract holds whatever flags the builder chose.
set(kernel_host_flags -O3 -fno-fast-math -ffp-contract=off)
if(COLLD_SANITIZE)
  # Checking every inlined temporary would take minutes to compile. Operands are still checked.
  list(APPEND kernel_host_flags -O1 -fno-sanitize=null,alignment,object-size,pointer-overflow)
  if(COLLD_SANITIZE MATCHES "address")
    list(APPEND kernel_host_flags -fno-sanitize-address-use-after-scope)
  endif()
endif()

set(cpu_flags_avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mf16c -DVECTOR_BYTES=64
                     -DNATIVE_FLOAT16=1)
set(cpu_flags_avx2 -mavx2 -mf16c -DVECTOR_BYTES=32 -DNATIVE_FLOAT16=1)
set(cpu_flags_neon -DNATIVE_FLOAT16=1)
set(cpu_flags_portable "")

function(colld_probe_cpu_variants)
  set(variants "")
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
    set(candidates avx512 avx2)
  elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
    set(candidates neon)
  endif()
  foreach(variant IN LISTS candidates)
    cmake_push_check_state(RESET)
    list(JOIN cpu_flags_${variant} " " CMAKE_REQUIRED_FLAGS)
    set(CMAKE_REQUIRED_INCLUDES "${PROJECT_SOURCE_DIR}")
    set(CMAKE_REQUIRED_QUIET ON)
    check_c_source_compiles("
      #include \"kernels/arithmetic/float16.h\"
      int main(int count, char **words)
      {
          vector low, high;
          float16_widen(vector_of((u32)count), &low, &high);
          return words && float16_narrow(low, high)[0];
      }" COLLD_COMPILES_${variant})
    cmake_pop_check_state()
    if(COLLD_COMPILES_${variant})
      list(APPEND variants ${variant})
    else()
      colld_summarize(${variant} "out: ${CMAKE_C_COMPILER} cannot compile it")
    endif()
  endforeach()
  list(APPEND variants portable)
  set(COLLD_CPU_VARIANTS "${variants}" CACHE INTERNAL "")
  list(JOIN variants ", " text)
  colld_summarize(host "in: ${text}, chosen at run time")
endfunction()

# --- GPU ---

# Sets `flags` to all that the GPU compiler is given. None of it comes from the host's flags.
function(colld_gpu_flags architecture)
  set(flags -std=c11 -O3 -ffreestanding -nostdinc -ffp-contract=off -fdenormal-fp-math=ieee
            -Wall -Wextra -Werror=unknown-attributes)
  if(COLLD_WERROR)
    list(APPEND flags -Werror)
  endif()
  set(ptx_flags --target=nvptx64-nvidia-cuda -S -fconvergent-functions -DNATIVE_FLOAT16=1)
  if(architecture STREQUAL "ptx")
    list(APPEND flags ${ptx_flags} -march=sm_70 --cuda-feature=+ptx70)
  elseif(architecture STREQUAL "ptx90")
    list(APPEND flags ${ptx_flags} -march=sm_90 --cuda-feature=+ptx78 -DLAUNCHED_EARLY)
  else()
    # Version 4 is the newest that ROCm 5 loads. With the matrix registers, clang takes the most of
    # each kind over all functions, and their sum may leave no room for two blocks.
    list(APPEND flags --target=amdgcn-amd-amdhsa -mcpu=${architecture} -nogpulib
                      -mcode-object-version=4 -Xclang -target-feature -Xclang -mai-insts)
  endif()
  set(flags "${flags}" PARENT_SCOPE)
endfunction()

# Sets `gpu_clang`, and `clang_problem` unless that is a clang that marks kernels.
function(colld_find_gpu_clang)
  set(gpu_clang "${COLLD_GPU_CLANG}")
  if(NOT gpu_clang)
    # Not cached, so that one which is installed later is found.
    unset(gpu_clang)
    find_program(gpu_clang NAMES clang-22 clang-21 clang-20 clang-19 clang NO_CACHE
                 NO_CMAKE_FIND_ROOT_PATH)
  endif()
  set(gpu_clang "${gpu_clang}" PARENT_SCOPE)
  execute_process(COMMAND "${gpu_clang}" --version OUTPUT_VARIABLE text ERROR_QUIET)
  if(NOT gpu_clang)
    set(problem "no clang was found")
  elseif(NOT text MATCHES "clang version ([0-9]+)")
    set(problem "${gpu_clang} is not a clang")
  elseif(CMAKE_MATCH_1 LESS 19)
    set(problem "${gpu_clang} is clang ${CMAKE_MATCH_1}, not 19 or newer")
  else()
    set(problem "")
  endif()
  set(clang_problem "${problem}" PARENT_SCOPE)
endfunction()

# Sets `built` to those of the architectures for which a trivial module builds, and `problem` to
# why the first of the others does not.
function(colld_probe_gpu_architectures)
  set(built "")
  set(problem "")
  set(probe "${CMAKE_CURRENT_BINARY_DIR}/probe")
  file(WRITE "${probe}.c" "int probe;\n")
  foreach(architecture IN LISTS ARGN)
    colld_gpu_flags(${architecture})
    execute_process(COMMAND "${gpu_clang}" ${flags} "${probe}.c" -o "${probe}.out"
                    RESULT_VARIABLE failed OUTPUT_QUIET ERROR_VARIABLE errors)
    if(NOT failed)
      list(APPEND built ${architecture})
    elseif(NOT problem)
      string(REGEX MATCH "[^\n;]+" problem "${errors}\n${failed}")
    endif()
  endforeach()
  set(built "${built}" PARENT_SCOPE)
  set(problem "${problem}" PARENT_SCOPE)
endfunction()

# Sets COLLD_HAVE_<vendor>, and adds to COLLD_GPU_ARCHITECTURES.
function(colld_probe_gpu_vendor vendor packages)
  set(COLLD_HAVE_${vendor} OFF CACHE INTERNAL "")
  string(TOLOWER ${vendor} part)
  string(TOUPPER "${COLLD_${vendor}}" wanted)
  if(NOT wanted MATCHES "^(AUTO|ON|OFF)$")
    message(FATAL_ERROR "COLLD_${vendor} is \"${COLLD_${vendor}}\": use AUTO, ON or OFF")
  elseif(wanted STREQUAL "OFF")
    colld_summarize(${part} "out: COLLD_${vendor} is OFF")
    return()
  endif()

  # Architectures that the builder chose are required; the usual ones are built where possible.
  set(chosen OFF)
  if(vendor STREQUAL "HIP" AND NOT "${ARGN}" STREQUAL "${usual_architectures}")
    set(chosen ON)
  endif()
  set(built "")
  set(problem "${clang_problem}")
  if(NOT problem)
    colld_probe_gpu_architectures(${ARGN})
  endif()
  if(NOT built AND (wanted STREQUAL "ON" OR chosen))
    message(FATAL_ERROR "${vendor} kernels cannot be built (${problem}): install ${packages}, "
                        "or name a compiler with -DCOLLD_GPU_CLANG=PATH")
  elseif(NOT built)
    colld_summarize(${part} "out: ${problem}; install ${packages}")
    return()
  endif()

  set(COLLD_HAVE_${vendor} ON CACHE INTERNAL "")
  set(architectures ${COLLD_GPU_ARCHITECTURES} ${built})
  set(COLLD_GPU_ARCHITECTURES "${architectures}" CACHE INTERNAL "")
  list(JOIN built ", " text)
  colld_summarize(${part} "in: ${text}, by ${gpu_clang}")
  set(missing ${ARGN})
  list(REMOVE_ITEM missing ${built})
  foreach(architecture IN LISTS missing)
    if(chosen)
      message(FATAL_ERROR "${architecture} cannot be built (${problem}): check its name, or "
                          "install a newer clang, such as clang-22 and lld-22")
    endif()
    colld_summarize(${architecture}
                    "out: ${gpu_clang} does not know it; install clang-22 and lld-22")
  endforeach()
endfunction()

# Machine code spares the driver compiling the PTX. Only this option needs a vendor's tool.
function(colld_probe_ptxas)
  if(NOT COLLD_CUDA_ARCHITECTURES)
    return()
  endif()
  find_program(COLLD_PTXAS ptxas PATHS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
  if(NOT COLLD_PTXAS OR NOT COLLD_HAVE_CUDA)
    message(FATAL_ERROR "COLLD_CUDA_ARCHITECTURES needs the CUDA kernels and ptxas: install "
                        "clang-19 and the CUDA toolkit, or leave it empty")
  endif()
  foreach(architecture IN LISTS COLLD_CUDA_ARCHITECTURES)
    if(NOT architecture MATCHES "^sm_[0-9]+$")
      message(FATAL_ERROR "COLLD_CUDA_ARCHITECTURES has \"${architecture}\": use names like sm_90")
    endif()
    colld_summarize(${architecture} "in: by ${COLLD_PTXAS}")
  endforeach()
  set(architectures ${COLLD_GPU_ARCHITECTURES} ${COLLD_CUDA_ARCHITECTURES})
  set(COLLD_GPU_ARCHITECTURES "${architectures}" CACHE INTERNAL "")
endfunction()

# Builds `source` as the image `prefix``architecture`, and adds that to `modules` and `list`. The
# kernels are those that `kernel_list` names. Further arguments are scripts that rewrite the module.
function(colld_add_gpu_module prefix architecture source kernel_list)
  set(module "${CMAKE_CURRENT_BINARY_DIR}/module.${prefix}${architecture}")
  set(modules ${modules} "${module}" PARENT_SCOPE)
  set(list "${list} \\\n    X(${prefix}${architecture}, \"${module}\")" PARENT_SCOPE)
  if(architecture MATCHES "^sm_")
    set(ptx "${CMAKE_CURRENT_BINARY_DIR}/module.${prefix}ptx")
    if(prefix STREQUAL "direct_" AND architecture MATCHES "^sm_(9[0-9]|[0-9][0-9][0-9])$")
      string(APPEND ptx 90)
    endif()
    add_custom_command(OUTPUT "${module}" DEPENDS "${ptx}"
                       COMMAND "${COLLD_PTXAS}" -arch ${architecture} "${ptx}" -o "${module}"
                       COMMENT "Assembling ${source} for ${architecture}" VERBATIM)
    return()
  endif()
  colld_gpu_flags(${architecture})
  set(scripts ${ARGN} CheckModule.cmake)
  list(TRANSFORM scripts PREPEND "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/")
  set(commands "")
  foreach(script IN LISTS scripts)
    list(APPEND commands COMMAND "${CMAKE_COMMAND}" "-DMODULE=${module}.unchecked"
                         "-DKERNEL_LIST=${CMAKE_CURRENT_SOURCE_DIR}/${kernel_list}" -P "${script}")
  endforeach()
  add_custom_command(
    OUTPUT "${module}"
    COMMAND "${gpu_clang}" ${flags} -I "${PROJECT_SOURCE_DIR}"
            "${CMAKE_CURRENT_SOURCE_DIR}/${source}" -o "${module}.unchecked"
    ${commands}
    COMMAND "${CMAKE_COMMAND}" -E rename "${module}.unchecked" "${module}"
    DEPENDS "${source}" "${kernel_list}" ${arg_HEADERS} ${scripts}
    COMMENT "Building ${source} for ${architecture}"
    VERBATIM)
endfunction()

# Builds the modules for each architecture, and writes the header that lists them for `embedder`.
function(colld_add_gpu_modules embedder)
  cmake_parse_arguments(arg "" "" "HEADERS;EXPERTS_HEADERS" ${ARGN})
  set(modules "")
  set(list "")
  foreach(architecture IN LISTS COLLD_GPU_ARCHITECTURES)
    colld_add_gpu_module("" ${architecture} gpu/kernels.c gpu/job.h)
    set(bounds BoundKernels.cmake)
    if(architecture MATCHES "^gfx")
      set(bounds "")
    endif()
    colld_add_gpu_module(direct_ ${architecture} direct/kernel.c direct/work.h ${bounds})
    if(architecture STREQUAL "ptx")
      colld_add_gpu_module(direct_ ptx90 direct/kernel.c direct/work.h ${bounds})
    endif()
  endforeach()
  list(APPEND arg_HEADERS ${arg_EXPERTS_HEADERS})
  foreach(architecture IN LISTS COLLD_GPU_ARCHITECTURES)
    colld_add_gpu_module(experts_ ${architecture} experts/gpu.c experts/job.h)
  endforeach()
  file(CONFIGURE OUTPUT kernel_images.h CONTENT "#define FOR_EACH_IMAGE(X)@list@\n" @ONLY)
  # Link-time optimization would hide the assembler's symbols from the archive's index.
  set_source_files_properties("${embedder}" PROPERTIES OBJECT_DEPENDS "${modules}"
                              INCLUDE_DIRECTORIES "${CMAKE_CURRENT_BINARY_DIR}"
                              COMPILE_OPTIONS -fno-lto)
endfunction()

colld_probe_cpu_variants()
colld_find_gpu_clang()
set(COLLD_GPU_ARCHITECTURES "" CACHE INTERNAL "")
colld_probe_gpu_vendor(CUDA "clang-19" ptx)
colld_probe_ptxas()
colld_probe_gpu_vendor(HIP "clang-19 and lld-19" ${COLLD_HIP_ARCHITECTURES})
