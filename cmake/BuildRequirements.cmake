# Finds the headers that come from the Python packages in pyproject.toml's build-system.requires.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

# Sets `variable` to a folder inside an installed package, unless it already names one.
function(find_package_folder variable package folder)
  if(IS_DIRECTORY "${${variable}}")
    return()
  endif()
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "from importlib.metadata import distribution; print(distribution('${package}').locate_file('${folder}'))"
    OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT IS_DIRECTORY "${found}")
    message(FATAL_ERROR "${Python_EXECUTABLE} lacks ${package}. Build with `pip install .` or `make build`.")
  endif()
  set(${variable} "${found}" CACHE PATH "${folder} of the Python package ${package}" FORCE)
endfunction()

find_package_folder(TVM_FFI_DIR apache-tvm-ffi tvm_ffi)
find_package_folder(CUTLASS_DIR nvidia-cutlass cutlass_library/source/include)
find_package_folder(CCCL_DIR nvidia-cuda-cccl nvidia/cu13/include/cccl)
find_package_folder(CUDA_HEADERS_DIR nvidia-cuda-runtime nvidia/cu13/include)

# The driver's header, alone. CCCL includes the runtime's headers if it sees them, and those need a toolkit's crt/.
set(DRIVER_HEADER_DIR "${PROJECT_BINARY_DIR}/driver_header")
configure_file("${CUDA_HEADERS_DIR}/cuda.h" "${DRIVER_HEADER_DIR}/cuda.h" COPYONLY)
