# Sets host_executorch, target_executorch and mlx_metal to the folders of those wheels, unpacked.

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

unpack_wheel(host_executorch "executorch==1.6.*")
unpack_wheel(mlx_metal "mlx-metal==0.32.5" --platform macosx_14_0_arm64)

set(target_executorch "${host_executorch}")
if(apple_on_linux)
  block(PROPAGATE target_executorch)
    string(APPEND ANODIZE_WHEEL_DIR "/macos")
    unpack_wheel(target_executorch "executorch==1.6.*" --platform macosx_14_0_arm64)
  endblock()
endif()
