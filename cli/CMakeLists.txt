# The program and the Python module both link the commands.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/main\\.cpp$")
add_library(offsim_cli STATIC ${sources})
target_link_libraries(offsim_cli PUBLIC offsim::api PRIVATE CLI11::CLI11 Threads::Threads)
target_compile_definitions(offsim_cli PRIVATE OFFSIM_VERSION="${PROJECT_VERSION}")
target_include_directories(offsim_cli PUBLIC .)

add_executable(offsim main.cpp)
target_link_libraries(offsim PRIVATE offsim_cli)
