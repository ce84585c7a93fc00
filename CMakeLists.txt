cmake_minimum_required(VERSION 3.20)
project(headstart LANGUAGES CXX)

option(HEADSTART_KERNEL_TESTS "Build the kernel tests" OFF)
set(HEADSTART_EMULATED "" CACHE STRING
    "For the kernel tests: all the x86 instruction sets that this processor lacks, to run on SIMDe")
option(HEADSTART_EMULATED_AMX "For the kernel tests: run AMX in plain C++" OFF)
option(HEADSTART_PORTABLE "Build only the portable kernels" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Only the FMAs that the source asks for: one that the compiler chose for one tile shape and not
# for another would make a request's logits depend on its neighbours in the batch.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi)
include_directories(csrc)

find_package(Threads REQUIRED)
add_library(core STATIC
  csrc/ceilings.cpp csrc/dispatch.cpp csrc/distribution.cpp csrc/experts.cpp csrc/file_copy.cpp
  csrc/linear.cpp csrc/lora.cpp csrc/matrix_unit.cpp csrc/memory.cpp csrc/next_step.cpp
  csrc/plan.cpp csrc/pool.cpp csrc/recurrent.cpp csrc/sampler.cpp
  csrc/attention/bidirectional.cpp csrc/attention/blocks.cpp
  csrc/attention/dense.cpp csrc/attention/eviction.cpp csrc/attention/layout.cpp
  csrc/attention/paged.cpp csrc/attention/rows.cpp csrc/attention/selective.cpp)
target_link_libraries(core PUBLIC Threads::Threads)
# These files are small, and most of their time to compile goes to the same standard headers.
set_target_properties(core PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

# Compiles `source` into the namespace `name`, for an instruction set and with the flags that follow.
function(add_kernels name source isa)
  add_library(${name} OBJECT ${source})
  target_compile_definitions(${name} PRIVATE HEADSTART_ISA=${name}
                                             HEADSTART_ISA_HEADER="isa/${isa}.h")
  if(isa IN_LIST HEADSTART_EMULATED)
    target_include_directories(${name} SYSTEM BEFORE PRIVATE tests/native/emulated)
  else()
    target_compile_options(${name} PRIVATE ${ARGN})
  endif()
  target_sources(core PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

function(add_isa name)
  add_kernels(${name} csrc/kernels/table.cpp ${name} ${ARGN})
endfunction()

add_isa(portable)
if(HEADSTART_PORTABLE)
  target_compile_definitions(core PRIVATE HEADSTART_PORTABLE)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # Without -mprfchw, a prefetch for writing becomes one for reading. Haswell lacks PREFETCHW, and
  # runs it as a no-op.
  set(avx2 -mavx2 -mfma -mf16c -mprfchw)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # GCC 12 warns of the undefined vectors in its own AVX-512 headers.
    list(APPEND avx512 -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
  add_isa(avx2 ${avx2})
  add_isa(avx_vnni ${avx2} -mavxvnni)
  add_isa(avx512bw ${avx512})
  add_isa(avx512_vnni ${avx512} -mavx512vnni)
  add_kernels(amx csrc/units/amx.cpp avx512_vnni ${avx512} -mavx512vnni)
  if(HEADSTART_EMULATED_AMX)
    target_include_directories(amx BEFORE PRIVATE tests/native/emulated_amx)
    target_compile_definitions(core PRIVATE HEADSTART_EMULATED_AMX)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon_dotprod -march=armv8.2-a+dotprod)
  add_kernels(i8mm csrc/units/i8mm.cpp neon_dotprod -march=armv8.2-a+dotprod+i8mm)
endif()

if(HEADSTART_EMULATED)
  target_compile_definitions(core PRIVATE HEADSTART_EMULATED)
endif()

if(HEADSTART_KERNEL_TESTS)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/native/*.cpp)
  add_executable(kernel_tests ${test_sources})
  target_link_libraries(kernel_tests PRIVATE core)
  set_target_properties(kernel_tests PROPERTIES UNITY_BUILD ON)
endif()

if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NOSTRIP NB_SUPPRESS_WARNINGS csrc/bindings.cpp)
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native LIBRARY DESTINATION headstart)
endif()
