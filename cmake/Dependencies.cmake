# Defines the targets executorch::*, metal_cpp and anodize_schema.

find_package(executorch CONFIG REQUIRED PATHS "${target_executorch}/executorch"
             NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)
# They would write the build directory into our libraries' search path.
foreach(component runtime kernels_optimized threadpool)
  set_property(TARGET executorch::${component} PROPERTY INTERFACE_LINK_OPTIONS "")
endforeach()
# The delegate uses no thread pool.
set_property(TARGET executorch::runtime PROPERTY INTERFACE_LINK_LIBRARIES "")

add_library(metal_cpp INTERFACE)
target_include_directories(metal_cpp SYSTEM INTERFACE "${mlx_metal}/mlx/include/metal_cpp")
# The MLX delegate has its own copy, and an app may hold both.
target_compile_definitions(metal_cpp INTERFACE METALCPP_SYMBOL_VISIBILITY_HIDDEN)

# Both libraries are used as headers alone, so this machine's serve for any target.
set(on_this_machine REQUIRED NO_CMAKE_FIND_ROOT_PATH PATHS /opt/homebrew/include /usr/include)
find_path(XXHASH_INCLUDE_DIR xxhash.h ${on_this_machine})
find_path(FLATBUFFERS_INCLUDE_DIR flatbuffers/flatbuffers.h ${on_this_machine})
# Generated C++ needs the flatc that matches those headers. Debian's is too old to write working
# Python, so ExecuTorch's does that.
find_program(FLATC flatc REQUIRED NO_CMAKE_FIND_ROOT_PATH HINTS "${FLATBUFFERS_INCLUDE_DIR}/../bin")
set(python_flatc "${host_executorch}/executorch/data/bin/flatc")

set(schema "${PROJECT_SOURCE_DIR}/schema/program.fbs")
set(generated "${PROJECT_BINARY_DIR}/generated")
add_custom_command(
  OUTPUT "${generated}/program_generated.h" "${generated}/program_generated.py"
  COMMAND "${FLATC}" --cpp --scoped-enums -o "${generated}" "${schema}"
  COMMAND "${python_flatc}" --python --gen-object-api --gen-onefile -o "${generated}" "${schema}"
  DEPENDS "${schema}")
add_library(anodize_schema INTERFACE "${generated}/program_generated.h")
# Links, since their folder's other headers are not the target's.
file(MAKE_DIRECTORY "${generated}")
file(CREATE_LINK "${FLATBUFFERS_INCLUDE_DIR}/flatbuffers" "${generated}/flatbuffers" SYMBOLIC)
file(CREATE_LINK "${XXHASH_INCLUDE_DIR}/xxhash.h" "${generated}/xxhash.h" SYMBOLIC)
target_include_directories(anodize_schema SYSTEM INTERFACE "${generated}")
target_compile_definitions(anodize_schema INTERFACE XXH_INLINE_ALL)
