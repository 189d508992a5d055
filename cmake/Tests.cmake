# Never built here, but clang-tidy needs its flags.
add_executable(example EXCLUDE_FROM_ALL examples/cpp/main.cpp)
target_link_libraries(example PRIVATE tilesieve::tilesieve)

# The target `check` builds and runs the C++ tests.
find_package(GTest)
if(NOT GTest_FOUND)
  add_custom_target(check VERBATIM COMMAND "${CMAKE_COMMAND}" -E echo
                    "Skipping the C++ tests, which need GoogleTest (on Debian or Ubuntu: libgmock-dev).")
  return()
endif()

# Stands in for the driver and for NVRTC, so that host code which launches kernels runs without a GPU.
add_library(fake_cuda SHARED EXCLUDE_FROM_ALL tests/fake_cuda/driver.cpp tests/fake_cuda/nvrtc.cpp)
target_include_directories(fake_cuda PUBLIC tests)
target_include_directories(fake_cuda SYSTEM PUBLIC "${DRIVER_HEADER_DIR}")
set_target_properties(fake_cuda PROPERTIES OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default
                      LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/fake_cuda")

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
add_executable(tilesieve_tests EXCLUDE_FROM_ALL ${test_sources})
target_include_directories(tilesieve_tests PRIVATE tests/cpp)
target_compile_definitions(tilesieve_tests PRIVATE "FAKE_CUDA_LIBRARY=\"$<TARGET_FILE:fake_cuda>\""
                           "DOCS_FOLDER=\"${PROJECT_SOURCE_DIR}/docs\"")
# These hold our layouts against CUTLASS's, which needs the CUDA runtime's headers.
file(GLOB cutlass_tests tests/cpp/cutlass/*.cpp)
set_source_files_properties(${cutlass_tests} PROPERTIES COMPILE_OPTIONS
                            "-isystem${CUTLASS_DIR};-isystem${CUDA_HEADERS_DIR}")
target_compile_options(tilesieve_tests PRIVATE -O1)
target_link_libraries(tilesieve_tests PRIVATE tilesieve_core fake_cuda GTest::gmock GTest::gtest_main)
# An RPATH, unlike a RUNPATH, outranks a real driver on LD_LIBRARY_PATH.
target_link_options(tilesieve_tests PRIVATE LINKER:--disable-new-dtags)

add_custom_target(check COMMAND tilesieve_tests --gtest_brief=1 USES_TERMINAL)
