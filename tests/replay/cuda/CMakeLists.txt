# The back end's own source against a stand-in for the runtime and cuBLASLt, with kernels on the CPU.
add_library(fake_cuda OBJECT fake_runtime.cpp fake_cublaslt.cpp emulated_kernels.cpp)
target_link_libraries(fake_cuda PRIVATE offsim_cuda_host)
target_compile_options(fake_cuda PRIVATE -O1 -fno-strict-aliasing -Wno-unknown-pragmas)

# What holds on the stand-in and on a GPU alike.
add_library(cuda_checks OBJECT kernels_test.cpp ../contract.cpp ../fixtures.cpp)
target_link_libraries(cuda_checks PUBLIC offsim_cuda_host test_support)

add_executable(test_cuda arena_test.cpp calibrate_test.cpp fake_gpu_test.cpp)
target_link_libraries(test_cuda PRIVATE cuda_checks offsim_cuda_host fake_cuda)
add_test(NAME cuda COMMAND test_cuda)
set_tests_properties(cuda PROPERTIES COST 10)  # the longest starts first

add_executable(test_cuda_gpu gpu_test.cpp)
target_link_libraries(test_cuda_gpu PRIVATE cuda_checks offsim_cuda_host offsim_cuda_kernels)
add_test(NAME cuda_gpu COMMAND test_cuda_gpu)
set_tests_properties(cuda_gpu PROPERTIES SKIP_REGULAR_EXPRESSION "NVIDIA driver|no GPU can be used")
