# Makes the library offsim::<folder> from the current folder's sources.
#
# Its headers are visible as "offsim/<folder>/..." only to targets that link it, so a folder
# cannot include one that it does not declare in USES. EXCEPT names a subfolder that builds itself.
function(offsim_folder)
  cmake_parse_arguments(ARG "" "EXCEPT" "USES;PRIVATE" ${ARGN})
  get_filename_component(folder ${CMAKE_CURRENT_SOURCE_DIR} NAME)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
  if(ARG_EXCEPT)
    list(FILTER sources EXCLUDE REGEX "/${folder}/${ARG_EXCEPT}/[^/]*$")
  endif()
  add_library(offsim_${folder} STATIC ${sources})
  add_library(offsim::${folder} ALIAS offsim_${folder})

  set(headers ${CMAKE_CURRENT_BINARY_DIR}/include)
  file(MAKE_DIRECTORY ${headers}/offsim)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${headers}/offsim/${folder} SYMBOLIC)
  target_include_directories(offsim_${folder} PUBLIC $<BUILD_INTERFACE:${headers}>)
  # These are only headers, so a user of the installed library does not need them.
  list(TRANSFORM ARG_PRIVATE REPLACE "^(Eigen3::Eigen|.+::headers)$" "$<BUILD_INTERFACE:\\1>")
  target_link_libraries(offsim_${folder} PUBLIC ${ARG_USES} PRIVATE ${ARG_PRIVATE})
endfunction()

# Lets the sources of `target` include NAME.inc, which holds the files given.
# The target generated_sources makes all such files, for clang-tidy.
add_custom_target(generated_sources)
function(offsim_embed target name)
  set(embedded ${CMAKE_CURRENT_BINARY_DIR}/generated/${name}.inc)
  add_custom_command(
    OUTPUT ${embedded}
    COMMAND ${CMAKE_COMMAND} "-DINPUTS=${ARGN}" -DOUTPUT=${embedded} -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
    DEPENDS ${ARGN} ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
    VERBATIM)
  add_custom_target(embed_${name} DEPENDS ${embedded})
  add_dependencies(generated_sources embed_${name})
  add_dependencies(${target} embed_${name})
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
endfunction()
