cmake_minimum_required(VERSION 3.22)
project(offsim VERSION 0.1.0 LANGUAGES CXX)

option(OFFSIM_TESTS "Build the tests and benchmarks" OFF)
option(OFFSIM_PYTHON_MODULE "Build the extension module of the Python package" OFF)
option(OFFSIM_WARNINGS_AS_ERRORS "Fail the build on a compiler warning" OFF)
set(OFFSIM_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize=")
option(OFFSIM_SANITIZE_FULLY "Keep the sanitizers' checks that are slow to compile" OFF)
# Batches twice as large take about 30% less time in all, and longer after an edit.
if(OFFSIM_SANITIZE)
  set(batch_size 24)
else()
  set(batch_size 12)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE ${batch_size} CACHE STRING "Sources compiled together; 0 for a whole folder")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

# GCC takes the sources of a unity build for headers, and so warns of their private types.
set(OFFSIM_WARNINGS -Wall -Wextra -Wshadow -Wno-missing-field-initializers
                    $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>
                    $<$<BOOL:${OFFSIM_WARNINGS_AS_ERRORS}>:-Werror>)
add_compile_options(${OFFSIM_WARNINGS})
if(OFFSIM_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE -O1)
  add_compile_options(-fsanitize=${OFFSIM_SANITIZE} -fno-sanitize-recover=all)
  # These checks more than double the compile time, which CI does not have.
  if(NOT OFFSIM_SANITIZE_FULLY)
    add_compile_options(-fno-sanitize=vptr,null,alignment,pointer-overflow,object-size
                        -fno-sanitize-address-use-after-scope)
  endif()
  add_link_options(-fsanitize=${OFFSIM_SANITIZE})
endif()

# If these two are downloaded, they are installed with the library, whose headers include them.
set(FMT_INSTALL ON CACHE BOOL "")
set(JSON_Install ON CACHE BOOL "")

include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)
include(cmake/folder.cmake)

set(OFFSIM_LIBRARIES core workloads schedules sim profiler replay notebooks_export compare api)
foreach(folder ${OFFSIM_LIBRARIES} cli)
  add_subdirectory(${folder})
endforeach()
if(OFFSIM_PYTHON_MODULE)
  add_subdirectory(python)
endif()

include(cmake/install.cmake)

if(OFFSIM_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
