# What `cmake --install` gives C++ users: the target tilesieve::tilesieve, in a prefix that may be moved.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# The core's own objects, linked again. Only what include/tilesieve declares is visible.
add_library(tilesieve_shared SHARED $<TARGET_OBJECTS:tilesieve_core>)
add_library(tilesieve::tilesieve ALIAS tilesieve_shared)
target_link_libraries(tilesieve_shared PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(tilesieve_shared PRIVATE LINKER:--no-undefined)
target_compile_features(tilesieve_shared INTERFACE cxx_std_20)
set_target_properties(tilesieve_shared PROPERTIES OUTPUT_NAME tilesieve EXPORT_NAME tilesieve
                      SOVERSION ${PROJECT_VERSION} LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")

# DLPack's header stays within our folder, so that installing replaces nobody else's copy.
set(dlpack "${TVM_FFI_DIR}/3rdparty/dlpack/include")
set(installed_dlpack "${CMAKE_INSTALL_INCLUDEDIR}/tilesieve/third_party")
target_include_directories(tilesieve_shared INTERFACE
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<BUILD_INTERFACE:${dlpack}>")
install(DIRECTORY "${PROJECT_SOURCE_DIR}/include/tilesieve" TYPE INCLUDE)
install(DIRECTORY "${dlpack}/dlpack" DESTINATION "${installed_dlpack}")
install(TARGETS tilesieve_shared EXPORT tilesieve
        INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}" "${installed_dlpack}")
install(FILES "${PROJECT_SOURCE_DIR}/LICENSE" TYPE DOC)

# The library looks for its sources in tilesieve/ beside itself, in the build tree too.
install_kernel_sources(tilesieve_shared "${CMAKE_INSTALL_LIBDIR}/tilesieve")
file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
file(CREATE_LINK "${bundle}" "${PROJECT_BINARY_DIR}/lib/tilesieve" SYMBOLIC)

# The target depends on no other package, so its export is the whole configuration.
set(package "${CMAKE_INSTALL_LIBDIR}/cmake/tilesieve")
install(EXPORT tilesieve NAMESPACE tilesieve:: FILE tilesieveConfig.cmake DESTINATION "${package}")
write_basic_package_version_file(tilesieveConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES "${PROJECT_BINARY_DIR}/tilesieveConfigVersion.cmake" DESTINATION "${package}")
