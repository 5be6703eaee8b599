file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX decoder_test)
add_executable(test_profiler ${sources})
target_link_libraries(test_profiler PRIVATE offsim::profiler offsim::notebooks_export test_support)
add_test(NAME profiler COMMAND test_profiler "~[cupti]")

# For the stand-in nsys of tests/python/traces/test_trace_export.py.
if(TARGET offsim_nvtx_submitter)
  add_library(double_nvtx_tool MODULE doubles/nvtx_tool.cpp)
  target_include_directories(double_nvtx_tool SYSTEM PRIVATE ${OFFSIM_NVTX_INCLUDE})
  target_compile_options(double_nvtx_tool PRIVATE -O0)
  set_target_properties(double_nvtx_tool PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/doubles)
endif()

if(NOT TARGET offsim_inject)
  return()
endif()

target_sources(test_profiler PRIVATE decoder_test.cpp)
target_include_directories(test_profiler PRIVATE ${PROJECT_SOURCE_DIR}/profiler/inject)
target_link_libraries(test_profiler PRIVATE offsim_cupti_decoder)
# From 13.2 on, CUPTI walks no buffer without a driver.
add_test(NAME cupti_decoder COMMAND test_profiler "[cupti]")
set_tests_properties(cupti_decoder PROPERTIES SKIP_REGULAR_EXPRESSION "needs an NVIDIA driver")

# Stand-ins for the driver and CUPTI, and a program to record, for tests/python/traces/test_record_command.py.
add_library(double_driver SHARED doubles/driver.cpp)
add_library(double_cupti SHARED doubles/cupti.cpp)
add_executable(double_program doubles/program.cpp)
foreach(target double_driver double_cupti double_program)
  target_link_libraries(${target} PRIVATE offsim_cupti_headers Threads::Threads ${CMAKE_DL_LIBS})
  target_compile_options(${target} PRIVATE -O0)
  set_target_properties(${target} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/doubles
                        RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/doubles)
endforeach()
set_target_properties(double_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
set_target_properties(double_cupti PROPERTIES OUTPUT_NAME cupti SOVERSION ${CUDAToolkit_VERSION_MAJOR})
target_link_libraries(double_program PRIVATE double_driver double_cupti)
