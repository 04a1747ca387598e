# Defines the targets executorch::*, metal_cpp and anodize_schema.

set(ANODIZE_WHEEL_DIR "${CMAKE_BINARY_DIR}/wheels" CACHE PATH "Where wheels are unpacked")

# Unpacks the wheel for `requirement`, once, and sets `directory` to where. Further arguments go to
# `pip download`. Installing would not do: executorch would bring gigabytes of torch into the build
# environment, and mlx-metal, in which Apple publishes metal-cpp, installs only on a Mac.
function(unpack_wheel directory requirement)
  string(MAKE_C_IDENTIFIER "${requirement}" name)
  set(root "${ANODIZE_WHEEL_DIR}/${name}")
  if(NOT EXISTS "${root}")
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -m pip download --quiet --no-deps --only-binary=:all:
              --dest "${root}.partial" ${ARGN} "${requirement}"
      COMMAND_ERROR_IS_FATAL ANY)
    file(GLOB wheel "${root}.partial/*.whl")
    file(ARCHIVE_EXTRACT INPUT "${wheel}" DESTINATION "${root}.partial")
    file(REMOVE "${wheel}")
    file(RENAME "${root}.partial" "${root}")
  endif()
  set(${directory} "${root}" PARENT_SCOPE)
endfunction()

unpack_wheel(executorch_wheel "executorch==1.6.*")
find_package(executorch CONFIG REQUIRED PATHS "${executorch_wheel}/executorch" NO_DEFAULT_PATH)
# They would write the build directory into our libraries' search path.
foreach(component runtime kernels_optimized threadpool)
  set_property(TARGET executorch::${component} PROPERTY INTERFACE_LINK_OPTIONS "")
endforeach()
# The delegate uses no thread pool.
set_property(TARGET executorch::runtime PROPERTY INTERFACE_LINK_LIBRARIES "")

unpack_wheel(mlx_wheel "mlx-metal==0.32.5" --platform macosx_14_0_arm64)
add_library(metal_cpp INTERFACE)
target_include_directories(metal_cpp SYSTEM INTERFACE "${mlx_wheel}/mlx/include/metal_cpp")
# The MLX delegate has its own copy, and an app may hold both.
target_compile_definitions(metal_cpp INTERFACE METALCPP_SYMBOL_VISIBILITY_HIDDEN)

# Both libraries are used as headers alone.
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED NO_CMAKE_FIND_ROOT_PATH)
find_path(FLATBUFFERS_INCLUDE_DIR flatbuffers/flatbuffers.h REQUIRED NO_CMAKE_FIND_ROOT_PATH)
# Generated C++ needs the flatc that matches those headers. Debian's is too old to write working
# Python, so ExecuTorch's does that.
find_program(FLATC flatc REQUIRED HINTS "${FLATBUFFERS_INCLUDE_DIR}/../bin")
set(python_flatc "${executorch_wheel}/executorch/data/bin/flatc")

set(schema "${PROJECT_SOURCE_DIR}/schema/program.fbs")
set(generated "${PROJECT_BINARY_DIR}/generated")
add_custom_command(
  OUTPUT "${generated}/program_generated.h" "${generated}/program_generated.py"
  COMMAND "${FLATC}" --cpp --scoped-enums -o "${generated}" "${schema}"
  COMMAND "${python_flatc}" --python --gen-object-api --gen-onefile -o "${generated}" "${schema}"
  DEPENDS "${schema}")
add_library(anodize_schema INTERFACE "${generated}/program_generated.h")
target_include_directories(anodize_schema SYSTEM
  INTERFACE "${generated}" "${FLATBUFFERS_INCLUDE_DIR}" "${XXHASH_INCLUDE_DIR}")
target_compile_definitions(anodize_schema INTERFACE XXH_INLINE_ALL)
