cmake_minimum_required(VERSION 3.28)

find_program(Python_EXECUTABLE python3 REQUIRED)
include(cmake/Compiler.cmake)
project(anodize LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Where the libraries and programs go, within the Python package. They find one another beside
# themselves, wherever the package is put.
set(ANODIZE_NATIVE_DIR anodize/_native)
if(APPLE)
  set(origin "@loader_path")
else()
  set(origin "$ORIGIN")
endif()
set(CMAKE_INSTALL_RPATH "${origin}")

include(cmake/Dependencies.cmake)

if(APPLE)
  target_link_libraries(metal_cpp INTERFACE "-framework Metal" "-framework Foundation"
                                            "-framework CoreGraphics")
else()
  add_subdirectory(simulator)
  target_link_libraries(metal_cpp INTERFACE anodize_simulator)
endif()

add_subdirectory(runtime)

install(FILES "${generated}/program_generated.py" DESTINATION anodize/payload RENAME schema.py)

option(ANODIZE_HARNESS "Also build the programs under tests/runtime/harness")
if(ANODIZE_HARNESS)
  add_subdirectory(tests/runtime/harness)
endif()
