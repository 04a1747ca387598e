// Finds the simulator's own files, and runs clang and lld within limits.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace anodize::simulator {

using Arguments = std::vector<std::string>;

// The folder that holds this library, the worker and the `msl` headers.
std::filesystem::path installation();

// The ziglang package's program, which contains both tools.
std::filesystem::path find_zig();

// Returns the tool's output. If it fails, throws a CompileError with its messages.
std::string run_zig(Arguments arguments, std::string_view input, int cpu_seconds);

}  // namespace anodize::simulator
