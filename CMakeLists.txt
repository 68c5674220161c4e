# Builds the CPU kernels once per tier. Python picks one library at run time.
cmake_minimum_required(VERSION 3.20)
project(saltern LANGUAGES C)

set(SIMDE_INCLUDE "" CACHE PATH "Emulate the AVX-512 tiers with the SIMDe headers in this folder")
option(SANITIZE "Build under AddressSanitizer and UBSan, for tests/backends/test_sanitizers.py")

find_package(Threads REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS src/saltern/backends/cpu/csrc/*.c)

function(add_tier name)
  cmake_parse_arguments(PARSE_ARGV 1 tier "" "" "DEFINES;FLAGS")
  add_library(${name} MODULE ${sources})
  set_target_properties(${name} PROPERTIES
    PREFIX "kernels-" SUFFIX ".so" C_STANDARD 11 C_EXTENSIONS OFF C_VISIBILITY_PRESET hidden)
  # Without -ffp-contract=off a compiler may fuse a multiply and an add on one tier only.
  target_compile_options(${name} PRIVATE
    -O3 -ffp-contract=off -fno-math-errno -fno-strict-aliasing
    -Wall -Wextra -Wno-unused-parameter ${tier_FLAGS})
  target_compile_definitions(${name} PRIVATE ${tier_DEFINES})
  if(SIMDE_INCLUDE)
    target_compile_definitions(${name} PRIVATE EMULATE_AVX512)
    target_include_directories(${name} SYSTEM PRIVATE ${SIMDE_INCLUDE})
  endif()
  if(SANITIZE)
    set(checks -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
    target_compile_options(${name} PRIVATE ${checks} -O1 -g1)
    target_link_options(${name} PRIVATE ${checks})
  endif()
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
  add_tier(avx512_vnni DEFINES TIER_AVX512 TIER_VNNI FLAGS ${avx512} ${vnni})
  add_tier(avx512_bf16 DEFINES TIER_AVX512 TIER_VNNI TIER_BF16 FLAGS ${avx512} ${vnni} ${bf16})
  add_tier(avx512_zen5
    DEFINES TIER_AVX512 TIER_VNNI TIER_BF16 TIER_WINOGRAD FLAGS ${avx512} ${vnni} ${bf16})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_tier(neon DEFINES TIER_NEON FLAGS -march=armv8.2-a+dotprod)
endif()
