# Plug-ins are looked for in lib/, beside bin/ or inside the Python package, so the name is the same everywhere.
foreach(plugin offsim_cuda offsim_inject)
  if(TARGET ${plugin})
    list(APPEND plugins ${plugin})
    set_target_properties(${plugin} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  endif()
endforeach()

if(SKBUILD)
  add_custom_target(offsim_wheel)
  add_dependencies(offsim_wheel offsim_python ${plugins})
  install(TARGETS offsim_python ${plugins} LIBRARY DESTINATION offsim/lib COMPONENT wheel)
  # Each release of fmt has its own library name, so the wheel carries the one that it was linked to.
  get_target_property(fmt_type fmt::fmt TYPE)
  if(fmt_type STREQUAL "SHARED_LIBRARY")
    install(FILES $<TARGET_FILE:fmt::fmt> RENAME $<TARGET_SONAME_FILE_NAME:fmt::fmt> DESTINATION offsim/lib
            COMPONENT wheel)
    set_target_properties(offsim_python ${plugins} PROPERTIES INSTALL_RPATH $ORIGIN)
  endif()
  return()
endif()

install(TARGETS offsim ${plugins} RUNTIME DESTINATION bin LIBRARY DESTINATION lib)

# offsim::offsim is every folder; offsim::sim and the like are one folder and what it uses.
add_library(offsim_all INTERFACE)
add_library(offsim::offsim ALIAS offsim_all)
set_target_properties(offsim_all PROPERTIES EXPORT_NAME offsim)
install(TARGETS offsim_all EXPORT offsim)
foreach(folder ${OFFSIM_LIBRARIES})
  target_link_libraries(offsim_all INTERFACE offsim_${folder})
  target_compile_features(offsim_${folder} INTERFACE cxx_std_20)
  set_target_properties(offsim_${folder} PROPERTIES EXPORT_NAME ${folder})
  install(TARGETS offsim_${folder} EXPORT offsim ARCHIVE DESTINATION lib INCLUDES DESTINATION include)
endforeach()

install(CODE "set(SOURCE \"${PROJECT_SOURCE_DIR}\")")
install(SCRIPT cmake/install_headers.cmake)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(offsim-config-version.cmake COMPATIBILITY SameMinorVersion)
install(EXPORT offsim NAMESPACE offsim:: FILE offsim-targets.cmake DESTINATION lib/cmake/offsim)
install(FILES cmake/offsim-config.cmake ${PROJECT_BINARY_DIR}/offsim-config-version.cmake DESTINATION lib/cmake/offsim)
