include(FetchContent)

# Takes the installed package if there is one, and otherwise the pinned release.
macro(offsim_require package repository tag)
  find_package(${package} QUIET)
  if(NOT ${package}_FOUND)
    message(STATUS "${package} is not installed; downloading ${tag}")
    FetchContent_Declare(${package} GIT_REPOSITORY ${repository} GIT_TAG ${tag} GIT_SHALLOW ON ${ARGN})
    FetchContent_MakeAvailable(${package})
  endif()
endmacro()

find_package(Threads REQUIRED)
find_package(ZLIB REQUIRED)
find_package(SQLite3 REQUIRED)
find_path(UNISTRING_HEADERS uniconv.h)
if(NOT UNISTRING_HEADERS)
  message(FATAL_ERROR "libunistring is missing; install libunistring-dev (Debian, Ubuntu) or libunistring-devel (Fedora)")
endif()
offsim_require(fmt https://github.com/fmtlib/fmt.git 10.2.1)
offsim_require(nlohmann_json https://github.com/nlohmann/json.git v3.11.3)
offsim_require(CLI11 https://github.com/CLIUtils/CLI11.git v2.4.2)

# Makes `target` from the folder that holds `header`. These libraries' own CMake projects configure
# their tests, and Eigen's a Fortran BLAS, where only the headers are wanted.
function(offsim_require_headers target header suffix repository tag)
  string(REGEX REPLACE "::.*" "" package ${target})
  find_path(${package}_HEADERS ${header} PATH_SUFFIXES ${suffix})
  if(NOT ${package}_HEADERS)
    message(STATUS "${package} is not installed; downloading ${tag}")
    FetchContent_Declare(${package} GIT_REPOSITORY ${repository} GIT_TAG ${tag} GIT_SUBMODULES ""
                         SOURCE_SUBDIR headers-only)
    FetchContent_MakeAvailable(${package})
    FetchContent_GetProperties(${package} SOURCE_DIR source)
    find_path(${package}_HEADERS ${header} PATHS ${source} ${source}/include NO_DEFAULT_PATH REQUIRED)
  endif()
  add_library(${target} INTERFACE IMPORTED)
  target_include_directories(${target} INTERFACE ${${package}_HEADERS})
endfunction()

offsim_require_headers(Eigen3::Eigen Eigen/Core eigen3 https://gitlab.com/libeigen/eigen.git 3.4.0)
offsim_require_headers(RapidJSON::headers rapidjson/reader.h include https://github.com/Tencent/rapidjson.git
                       24b5e7a8b27f42fa16b96fc70aade9106cf7102f)

if(OFFSIM_TESTS)
  set(BENCHMARK_ENABLE_TESTING OFF)
  offsim_require(Catch2 https://github.com/catchorg/Catch2.git v3.5.4)
  offsim_require(benchmark https://github.com/google/benchmark.git v1.8.3)
endif()
