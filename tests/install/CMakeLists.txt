# A user's project, which tests/python/test_install.py builds against the installed library.
cmake_minimum_required(VERSION 3.22)
project(predict LANGUAGES CXX)

find_package(offsim 0.1 REQUIRED)
add_executable(predict predict.cpp)
target_link_libraries(predict PRIVATE offsim::offsim)

add_executable(compare_policy compare_policy.cpp one_ahead.cpp)
target_link_libraries(compare_policy PRIVATE offsim::offsim)
