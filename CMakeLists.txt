# Builds the CPU kernels once per tier. Python picks one library at run time.
cmake_minimum_required(VERSION 3.20)

# scikit-build-core deletes the build folder's own CMakeFiles at each isolated install. Objects in
# a subfolder outlive that, so a reinstall compiles only what has changed.
if(CMAKE_CURRENT_BINARY_DIR STREQUAL CMAKE_BINARY_DIR)
  project(saltern LANGUAGES C)
  add_subdirectory(. tiers)
  return()
endif()

set(SIMDE_INCLUDE "" CACHE PATH "Emulate the AVX-512 tiers with the SIMDe headers in this folder")
option(SANITIZE "Build under AddressSanitizer and UBSan, for tests/backends/test_sanitizers.py")

find_package(Threads REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS src/saltern/backends/cpu/csrc/*.c)

# Without -ffp-contract=off a compiler may fuse a multiply and an add on one tier only.
add_compile_options(
  -O3 -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wextra -Wno-unused-parameter)
if(SIMDE_INCLUDE)
  add_compile_definitions(EMULATE_AVX512)
  include_directories(SYSTEM ${SIMDE_INCLUDE})
endif()
if(SANITIZE)
  set(checks -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  add_compile_options(${checks} -O1 -g1)
  add_link_options(${checks})
endif()

# A tier that EXTENDS another adds to its DEFINES and FLAGS, and reuses its objects but for the
# sources that it CHANGES. tests/shipping/test_tiers.py checks those lists.
function(add_tier name)
  cmake_parse_arguments(PARSE_ARGV 1 tier "" "EXTENDS" "DEFINES;FLAGS;CHANGES")
  set(defines ${${tier_EXTENDS}_defines} ${tier_DEFINES})
  set(flags ${${tier_EXTENDS}_flags} ${tier_FLAGS})
  set(${name}_defines ${defines} PARENT_SCOPE)
  set(${name}_flags ${flags} PARENT_SCOPE)

  add_library(${name} MODULE)
  foreach(source ${sources})
    cmake_path(GET source STEM part)
    if(tier_EXTENDS AND NOT part IN_LIST tier_CHANGES)
      set(object ${${tier_EXTENDS}_${part}})
    else()
      set(object ${name}-${part})
      add_library(${object} OBJECT ${source})
      set_target_properties(${object} PROPERTIES
        C_STANDARD 11 C_EXTENSIONS OFF C_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)
      target_compile_definitions(${object} PRIVATE ${defines})
      target_compile_options(${object} PRIVATE ${flags})
    endif()
    set(${name}_${part} ${object} PARENT_SCOPE)
    target_sources(${name} PRIVATE $<TARGET_OBJECTS:${object}>)
  endforeach()
  set_target_properties(${name} PROPERTIES
    PREFIX "kernels-" SUFFIX ".so" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR})
  target_link_libraries(${name} PRIVATE Threads::Threads m)
  install(TARGETS ${name} LIBRARY DESTINATION saltern/backends/cpu)
endfunction()

add_tier(scalar)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c) # every CPU with AVX2 has F16C
  if(SIMDE_INCLUDE)
    set(avx512 ${avx2} -O1 -Wno-psabi)
  else()
    set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    set(vnni -mavx512vnni)
    set(bf16 -mavx512bf16)
  endif()
  add_tier(avx2 DEFINES TIER_AVX2 FLAGS ${avx2})
  add_tier(avx512 DEFINES TIER_AVX512 FLAGS ${avx512})
  add_tier(avx512_vnni EXTENDS avx512 DEFINES TIER_VNNI FLAGS ${vnni}
    CHANGES attention product_blocks product_wide tile_attention)
  add_tier(avx512_bf16 EXTENDS avx512_vnni DEFINES TIER_BF16 FLAGS ${bf16} CHANGES product_wide)
  add_tier(avx512_zen5 EXTENDS avx512_bf16 DEFINES TIER_WINOGRAD
    CHANGES product_wide product_winograd)
  include(CheckCSourceCompiles)
  check_c_source_compiles([[int main(void) { __asm__("tilerelease"); }]] ASSEMBLES_AMX)
  if(ASSEMBLES_AMX AND NOT SIMDE_INCLUDE AND CMAKE_SYSTEM_NAME STREQUAL Linux)
    add_tier(amx EXTENDS avx512_vnni DEFINES TIER_AMX CHANGES product_amx product_wide tiers)
    target_compile_definitions(scalar-tiers PRIVATE BUILT_AMX)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_tier(neon DEFINES TIER_NEON FLAGS -march=armv8.2-a+dotprod)
endif()
