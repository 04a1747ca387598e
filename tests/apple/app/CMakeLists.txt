# An app as a user would write it, for test_linking.py.
cmake_minimum_required(VERSION 3.28)
project(app LANGUAGES CXX)

find_package(executorch CONFIG REQUIRED)
find_package(anodize 0.1 CONFIG REQUIRED)

add_library(main OBJECT main.cpp)
target_link_libraries(main PRIVATE executorch::runtime)
foreach(kind static shared)
  add_executable(${kind})
  target_link_libraries(${kind} PRIVATE main anodize::${kind} executorch::runtime)
endforeach()
