cmake_minimum_required(VERSION 3.25)
project(BurnishExample LANGUAGES CXX)

find_package(Burnish REQUIRED)
add_executable(count count.cpp)
target_link_libraries(count PRIVATE Burnish::burnish)
