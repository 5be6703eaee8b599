file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(test_support PUBLIC offsim::workloads Catch2::Catch2)
target_compile_definitions(test_support PUBLIC OFFSIM_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
# Test code is not what is timed, and compiles several times faster without optimisation.
target_compile_options(test_support PUBLIC -O0)
set_target_properties(test_support PROPERTIES UNITY_BUILD OFF)

# The one test of a whole corpus would take minutes under a sanitizer; others read samples of it.
if(OFFSIM_SANITIZE)
  set(left_out "~[corpus]")
else()
  set(api_suite api)  # building that whole folder under a sanitizer would take minutes too
endif()
foreach(folder core workloads schedules sim replay compare ${api_suite})
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_executable(test_${folder} ${sources})
  target_link_libraries(test_${folder} PRIVATE offsim::${folder} test_support)
  add_test(NAME ${folder} COMMAND test_${folder} ${left_out})
endforeach()

add_subdirectory(profiler)
add_subdirectory(fuzz)

# What runs on several threads, apart from the rest so that it builds quickly under the thread sanitizer.
add_executable(test_threads threads/threads_test.cpp)
target_link_libraries(test_threads PRIVATE offsim::replay test_support)
add_test(NAME threads COMMAND test_threads)

add_custom_target(test_suites DEPENDS test_core test_workloads test_schedules test_sim test_replay test_profiler
                                      test_compare test_threads)

file(GLOB benchmarks CONFIGURE_DEPENDS benchmarks/*.cpp)
foreach(source ${benchmarks})
  get_filename_component(name ${source} NAME_WE)
  add_executable(bench_${name} ${source})
  target_link_libraries(bench_${name} PRIVATE offsim::api benchmark::benchmark)
endforeach()

# test_this_computer.py puts it on the library path.
add_library(stand_in_nvml SHARED doubles/nvml.cpp)
target_link_libraries(stand_in_nvml PRIVATE nlohmann_json::nlohmann_json)
target_compile_options(stand_in_nvml PRIVATE -O0)
set_target_properties(stand_in_nvml PROPERTIES OUTPUT_NAME nvidia-ml SOVERSION 1
                                               LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/stand-ins)

add_executable(sample_benchmarks compare/sample/benchmarks.cpp)
target_link_libraries(sample_benchmarks PRIVATE benchmark::benchmark)
target_compile_features(sample_benchmarks PRIVATE cxx_std_20)

target_sources(bench_plan_quality PRIVATE sim/raised_limits.cpp)
target_include_directories(bench_plan_quality PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_definitions(bench_policy_cost PRIVATE OFFSIM_ROOT="${PROJECT_SOURCE_DIR}")
target_compile_definitions(bench_compare_rates PRIVATE OFFSIM_ROOT="${PROJECT_SOURCE_DIR}")

add_executable(offsim_with_own_policy own_policy/main.cpp)
target_link_libraries(offsim_with_own_policy PRIVATE offsim_cli)

target_sources(bench_engine_speed PRIVATE benchmarks/peers/heap.cpp benchmarks/peers/recurrence.cpp)
find_library(SIMGRID_LIBRARY simgrid)
find_path(SIMGRID_HEADERS simgrid/s4u.hpp)
if(SIMGRID_LIBRARY AND SIMGRID_HEADERS)
  target_sources(bench_engine_speed PRIVATE benchmarks/peers/simgrid.cpp)
  target_include_directories(bench_engine_speed SYSTEM PRIVATE ${SIMGRID_HEADERS})
  target_link_libraries(bench_engine_speed PRIVATE ${SIMGRID_LIBRARY})
  target_compile_definitions(bench_engine_speed PRIVATE OFFSIM_SIMGRID)
endif()

if(OFFSIM_CUDA)
  add_subdirectory(replay/cuda)
endif()

add_executable(routing_fit ${PROJECT_SOURCE_DIR}/tools/routing_fit.cpp)
target_link_libraries(routing_fit PRIVATE offsim::schedules)
