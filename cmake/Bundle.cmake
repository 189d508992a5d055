# Lays out tilesieve/_bundle, which holds all that the Python package needs beside its own modules:
#   libtilesieve.so, version, kernels/, third_party/{cute,cutlass,cccl,versions}
# A wheel gets copies. A development build gets links, so that an edited kernel needs no rebuild.
set(bundle "${PROJECT_BINARY_DIR}/bundle")
set_target_properties(tilesieve PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${bundle}")

# Stands for these libraries' headers in cache keys.
file(STRINGS "${CUTLASS_DIR}/cutlass/version.h" cutlass_version REGEX "^#define CUTLASS_(MAJOR|MINOR|PATCH) ")
file(STRINGS "${CCCL_DIR}/cuda/std/__cccl/version.h" cccl_version REGEX "^#define CCCL_VERSION ")
file(WRITE "${bundle}/third_party/versions" "${cutlass_version};${cccl_version}\n")

# Installs kernels/ and third_party/ in `folder`, once `target` is built.
function(install_kernel_sources target folder)
  set(copies "${PROJECT_BINARY_DIR}/third_party")
  set(script "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/copy_headers.py")
  file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/kernels/*")
  add_custom_command(
    OUTPUT "${copies}.done" DEPENDS "${script}" ${kernel_files} "${CUTLASS_DIR}/cutlass/version.h"
                                    "${CCCL_DIR}/cuda/std/__cccl/version.h"
    COMMAND "${Python_EXECUTABLE}" "${script}" "${PROJECT_SOURCE_DIR}/kernels" "${CUTLASS_DIR}" "${CCCL_DIR}"
            "${copies}"
    COMMAND "${CMAKE_COMMAND}" -E touch "${copies}.done"
    COMMENT "Choosing the CUTLASS and CCCL headers that the kernels reach" VERBATIM)
  add_custom_target(tilesieve_third_party DEPENDS "${copies}.done")
  add_dependencies(${target} tilesieve_third_party)
  install(DIRECTORY "${PROJECT_SOURCE_DIR}/kernels" "${copies}" DESTINATION "${folder}")
  install(FILES "${bundle}/third_party/versions" DESTINATION "${folder}/third_party")
endfunction()

if(SKBUILD)
  file(WRITE "${bundle}/version" "${SKBUILD_PROJECT_VERSION_FULL}\n")
  install(TARGETS tilesieve DESTINATION tilesieve/_bundle)
  install(FILES "${bundle}/version" DESTINATION tilesieve/_bundle)
  install_kernel_sources(tilesieve tilesieve/_bundle)
else()
  set_target_properties(tilesieve PROPERTIES EXCLUDE_FROM_ALL ON)  # C++ users need no binding
  file(CREATE_LINK "${PROJECT_SOURCE_DIR}/kernels" "${bundle}/kernels" SYMBOLIC)
  file(CREATE_LINK "${CUTLASS_DIR}/cute" "${bundle}/third_party/cute" SYMBOLIC)
  file(CREATE_LINK "${CUTLASS_DIR}/cutlass" "${bundle}/third_party/cutlass" SYMBOLIC)
  file(CREATE_LINK "${CCCL_DIR}" "${bundle}/third_party/cccl" SYMBOLIC)
endif()
