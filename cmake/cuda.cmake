# CUDA is optional. Only plug-ins link it, so the program starts where there is none.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
  set(toolkit_is_complete ON)
else()
  set(toolkit_is_complete OFF)
endif()
option(OFFSIM_CUDA "Build the plug-ins that need the CUDA Toolkit" ${toolkit_is_complete})

# The program looks for plug-ins in ../lib from its own folder.
set(OFFSIM_PLUGIN_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

if(OFFSIM_CUDA)
  find_package(CUDAToolkit REQUIRED)
  if(NOT CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  # A driver cannot compile the PTX of a newer toolkit, so each generation from Turing on that the toolkit
  # knows gets native code, which also runs on its later minor versions. The newest adds PTX for later GPUs.
  if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE known_codes
                    COMMAND_ERROR_IS_FATAL ANY)
    set(CMAKE_CUDA_ARCHITECTURES "")
    foreach(generation 75 80 90 100 110 120)
      if(known_codes MATCHES "sm_${generation}\n")
        list(APPEND CMAKE_CUDA_ARCHITECTURES ${generation}-real)
        set(newest_generation ${generation})
      endif()
    endforeach()
    list(APPEND CMAKE_CUDA_ARCHITECTURES ${newest_generation}-virtual)
  endif()
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)  # each target names the runtime that it links
  enable_language(CUDA)
endif()
