# Every build compiles the targets, so that they keep up with the parsers. Only tools/fuzz.sh links them.
add_library(fuzz_targets OBJECT targets.cpp)
target_link_libraries(fuzz_targets PUBLIC offsim::notebooks_export offsim::profiler)
target_compile_definitions(fuzz_targets PRIVATE OFFSIM_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")
target_compile_options(fuzz_targets PRIVATE -O0)

if(OFFSIM_SANITIZE MATCHES fuzzer-no-link)
  add_executable(fuzz)
  target_link_libraries(fuzz PRIVATE fuzz_targets -fsanitize=fuzzer)
endif()
