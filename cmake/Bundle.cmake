# Lays out tilesieve/_bundle, which holds all that the Python package needs beside its own modules:
#   libtilesieve.so, version, kernels/, third_party/{cute,cutlass,cccl,versions}
# A wheel gets copies. A development build gets links, so that an edited kernel needs no rebuild.
set(bundle "${PROJECT_BINARY_DIR}/bundle")
set_target_properties(tilesieve PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${bundle}")

# Stands for these libraries' headers in cache keys.
file(STRINGS "${CUTLASS_DIR}/cutlass/version.h" cutlass_version REGEX "^#define CUTLASS_(MAJOR|MINOR|PATCH) ")
file(STRINGS "${CCCL_DIR}/cuda/std/__cccl/version.h" cccl_version REGEX "^#define CCCL_VERSION ")
file(WRITE "${bundle}/third_party/versions" "${cutlass_version};${cccl_version}\n")

if(SKBUILD)
  file(WRITE "${bundle}/version" "${SKBUILD_PROJECT_VERSION_FULL}\n")
  execute_process(
    COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/copy_headers.py"
            "${PROJECT_SOURCE_DIR}/kernels" "${CUTLASS_DIR}" "${CCCL_DIR}" "${PROJECT_BINARY_DIR}/third_party"
    COMMAND_ERROR_IS_FATAL ANY)
  install(TARGETS tilesieve DESTINATION tilesieve/_bundle)
  install(FILES "${bundle}/version" DESTINATION tilesieve/_bundle)
  install(DIRECTORY kernels "${bundle}/third_party" "${PROJECT_BINARY_DIR}/third_party"
          DESTINATION tilesieve/_bundle)
else()
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/kernels" "${bundle}/kernels" SYMBOLIC)
  file(CREATE_LINK "${CUTLASS_DIR}/cute" "${bundle}/third_party/cute" SYMBOLIC)
  file(CREATE_LINK "${CUTLASS_DIR}/cutlass" "${bundle}/third_party/cutlass" SYMBOLIC)
  file(CREATE_LINK "${CCCL_DIR}" "${bundle}/third_party/cccl" SYMBOLIC)
endif()
