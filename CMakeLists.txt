# The native kernel: a plain shared library that links to neither Python nor torch.
cmake_minimum_required(VERSION 3.18)
project(shardinit LANGUAGES NONE)

option(SHARDINIT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

# The package works without this library, and says on first use that it is missing.
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(WARNING "Found neither GCC nor Clang for C++, so shardinit goes without its CPU kernel.")
  return()
endif()

# A file named *_avx2.cpp, *_avx512.cpp or *_neon.cpp is built for that instruction set, where the
# target has it. Every other file must run on any processor.
file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
file(GLOB avx2 native/*_avx2.cpp)
file(GLOB avx512 native/*_avx512.cpp)
file(GLOB neon native/*_neon.cpp)
list(REMOVE_ITEM sources ${avx2} ${avx512} ${neon})
add_library(shardinit MODULE ${sources})

# Ask the compiler, since CMAKE_SYSTEM_PROCESSOR names the host in a macOS cross build.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" SHARDINIT_X86)
check_cxx_symbol_exists(__AARCH64EL__ "" SHARDINIT_ARM)
if(SHARDINIT_X86)
  target_sources(shardinit PRIVATE ${avx2} ${avx512})
  target_compile_definitions(shardinit PRIVATE SHARDINIT_X86)
  set_source_files_properties(${avx2} PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  set_source_files_properties(${avx512} PROPERTIES COMPILE_OPTIONS
    "-mavx512f;-mavx512dq;-mavx512bw;-mavx512vl;-mfma")
elseif(SHARDINIT_ARM)
  target_sources(shardinit PRIVATE ${neon})
  target_compile_definitions(shardinit PRIVATE SHARDINIT_ARM)
endif()

# The bits depend on the first two: the compiler may fuse and reorder nothing.
target_compile_options(shardinit PRIVATE -fno-fast-math -ffp-contract=off -Wall)
# GCC 12 warns about its own AVX-512 header.
target_compile_options(shardinit PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
target_compile_features(shardinit PRIVATE cxx_std_17)
set_target_properties(shardinit PROPERTIES
  PREFIX lib SUFFIX .so CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)

find_package(Threads REQUIRED)
target_link_libraries(shardinit PRIVATE Threads::Threads)

if(SHARDINIT_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(shardinit PRIVATE ${sanitizers} -O1 -g1 -fno-omit-frame-pointer)
  target_link_options(shardinit PRIVATE ${sanitizers})
endif()

install(TARGETS shardinit LIBRARY DESTINATION shardinit/kernels/lib)
