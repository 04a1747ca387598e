# Included ahead of project(). gcc cannot compile metal-cpp, so Linux builds use the clang inside
# the ziglang wheel unless -DCMAKE_CXX_COMPILER names another clang.
#
# `zig clang` uses the system's libstdc++, as ExecuTorch does; `zig c++` would link libc++.
if(CMAKE_HOST_LINUX AND (apple_on_linux OR NOT DEFINED CMAKE_CXX_COMPILER))
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "import ziglang; print(ziglang.__path__[0], end='')"
    OUTPUT_VARIABLE zig
    COMMAND_ERROR_IS_FATAL ANY)
  cmake_host_system_information(RESULT processor QUERY OS_PLATFORM)
  set(target_flags --target=${processor}-linux-gnu)
  if(apple_on_linux)
    include("${CMAKE_CURRENT_LIST_DIR}/AppleOnLinux.cmake")
  endif()
  set(clang "${zig}/zig" clang ${target_flags} "-resource-dir=${zig}/lib")
  set(CMAKE_CXX_COMPILER ${clang} --driver-mode=g++)
endif()
