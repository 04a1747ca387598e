# Metal for Linux. Link `anodize_simulator` in place of the Metal and Foundation frameworks.
find_package(Threads REQUIRED)
# Static, so that a wheel does not need this version of Boost where it is installed.
find_library(boost_context libboost_context.a REQUIRED)

include_directories(.)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
link_libraries($<BUILD_INTERFACE:Threads::Threads> ${CMAKE_DL_LIBS})

file(GLOB host_sources CONFIGURE_DEPENDS host/*.cpp compiler/*.cpp)
add_library(anodize_simulator SHARED ${host_sources})
target_include_directories(anodize_simulator SYSTEM
  PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>")
target_compile_options(anodize_simulator INTERFACE -fblocks)
set_target_properties(anodize_simulator PROPERTIES CXX_VISIBILITY_PRESET hidden)

add_executable(anodize_msl_lint lint_main.cpp)
target_link_libraries(anodize_msl_lint PRIVATE anodize_simulator)

# Kernels link against the worker's own symbols and against libm. A sanitizer's run-time library
# could not work inside the worker's confinement.
file(GLOB worker_sources CONFIGURE_DEPENDS worker/*.cpp)
add_executable(anodize_gpu_worker ${worker_sources})
target_link_libraries(anodize_gpu_worker PRIVATE ${boost_context} seccomp m)
target_compile_options(anodize_gpu_worker PRIVATE -O2 -fno-sanitize=all)
target_link_options(anodize_gpu_worker PRIVATE -fno-sanitize=all
                    "LINKER:--no-as-needed,--export-dynamic-symbol=anodize_*"
                    "LINKER:--export-dynamic-symbol=__asan_*")

# The library looks for the headers beside itself, in the build tree too.
file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/msl" "${CMAKE_CURRENT_BINARY_DIR}/msl" SYMBOLIC)
add_dependencies(anodize_simulator anodize_gpu_worker)

install(TARGETS anodize_simulator EXPORT anodize DESTINATION "${ANODIZE_NATIVE_DIR}")
install(TARGETS anodize_gpu_worker anodize_msl_lint DESTINATION "${ANODIZE_NATIVE_DIR}")
install(DIRECTORY msl DESTINATION "${ANODIZE_NATIVE_DIR}")
