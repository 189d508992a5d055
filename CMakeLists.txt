cmake_minimum_required(VERSION 3.24)
project(tilesieve VERSION 0.1 LANGUAGES CXX)

option(TILESIEVE_TESTS "Build the C++ tests, if GoogleTest is installed" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Headers shared with the GPU carry `#pragma unroll`, and designated initialisers leave defaults out on purpose.
add_compile_options(-Wall -Wextra -Wno-unknown-pragmas -Wno-missing-field-initializers)

find_package(Threads REQUIRED)
include(cmake/BuildRequirements.cmake)

# The library proper, which knows no framework and no binding.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/*.cpp)
file(GLOB ffi_sources CONFIGURE_DEPENDS src/ffi/*.cpp)
list(REMOVE_ITEM core_sources ${ffi_sources})
add_library(tilesieve_core STATIC ${core_sources})
add_library(tilesieve::core ALIAS tilesieve_core)
target_compile_features(tilesieve_core PUBLIC cxx_std_20)
target_include_directories(tilesieve_core PUBLIC include src kernels)
target_include_directories(tilesieve_core SYSTEM PUBLIC
  "${TVM_FFI_DIR}/3rdparty/dlpack/include" "${CCCL_DIR}" "${DRIVER_HEADER_DIR}")
target_link_libraries(tilesieve_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
# Otherwise GCC vectorises the gradient of PolyNorm's clamp only with AVX-512's masks. No result changes.
file(GLOB norm_kernel_sources src/norm/cpu/*.cpp)
set_source_files_properties(${norm_kernel_sources} PROPERTIES COMPILE_OPTIONS -fno-trapping-math)

# The binding. Python imports tvm_ffi first, so its library is already loaded and needs no search path.
add_library(tilesieve MODULE ${ffi_sources})
target_include_directories(tilesieve SYSTEM PRIVATE "${TVM_FFI_DIR}/include")
target_link_libraries(tilesieve PRIVATE tilesieve_core "${TVM_FFI_DIR}/lib/libtvm_ffi.so")
target_link_options(tilesieve PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,libtilesieve_core.a)
set_target_properties(tilesieve PROPERTIES SKIP_BUILD_RPATH ON)

include(cmake/Bundle.cmake)
if(NOT SKBUILD)
  include(cmake/Package.cmake)
endif()
if(TILESIEVE_TESTS)
  include(cmake/Tests.cmake)
endif()
