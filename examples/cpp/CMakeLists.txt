#   cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH=/where/tilesieve/is/installed
#   cmake --build build/example
#   build/example/example [--gpu]
cmake_minimum_required(VERSION 3.24)
project(tilesieve_example LANGUAGES CXX)

find_package(tilesieve 0.1 REQUIRED)
add_executable(example main.cpp)
target_link_libraries(example PRIVATE tilesieve::tilesieve)

# Tilesieve links no CUDA library, and allocates nothing on a GPU. The example does that with the CUDA runtime.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  target_compile_definitions(example PRIVATE WITH_CUDA)
  target_link_libraries(example PRIVATE CUDA::cudart)
endif()
