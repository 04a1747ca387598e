# `cmake -DPython_EXECUTABLE=... -P cmake/BuildInPlace.cmake` builds, and leaves what a wheel would
# add to the package inside backend/anodize, so that the checkout works where it is.
cmake_minimum_required(VERSION 3.28)

cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH root)
set(build "${root}/build/native")
set(stage "${build}/stage")

function(run)
  execute_process(COMMAND ${ARGN} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

file(LOCK "${root}/build/native.lock")
if(NOT EXISTS "${build}/build.ninja")
  run("${CMAKE_COMMAND}" -S "${root}" -B "${build}" -G Ninja -DCMAKE_BUILD_TYPE=Release
      "-DPython_EXECUTABLE=${Python_EXECUTABLE}" "-DANODIZE_WHEEL_DIR=${root}/build/wheels"
      "-DCMAKE_INSTALL_PREFIX=${stage}" -DCMAKE_INSTALL_MESSAGE=NEVER)
endif()
run("${CMAKE_COMMAND}" --build "${build}" -- --quiet)
run("${CMAKE_COMMAND}" --install "${build}" OUTPUT_QUIET)

# A rename is atomic, and a process that has the old file mapped keeps it.
file(GLOB_RECURSE files RELATIVE "${stage}" "${stage}/anodize/*")
foreach(name IN LISTS files)
  set(target "${root}/backend/${name}")
  execute_process(COMMAND "${CMAKE_COMMAND}" -E compare_files "${stage}/${name}" "${target}"
                  RESULT_VARIABLE differs)
  if(differs)
    cmake_path(GET target PARENT_PATH directory)
    file(MAKE_DIRECTORY "${directory}")
    file(COPY_FILE "${stage}/${name}" "${target}.new")
    file(RENAME "${target}.new" "${target}")
  endif()
endforeach()
