// Turns preprocessed MSL into text that clang accepts, line for line.
#pragma once

#include <map>

#include "compiler/kernels.h"

namespace anodize::simulator {

// Function constants by index, each as a C++ literal.
using Constants = std::map<int, std::string>;

// C++ without address spaces, and an entry point that calls `kernel`.
std::string rewrite_as_cpp(const Tokens& tokens, const std::vector<Kernel>& kernels,
                           const Kernel& kernel, const Constants& constants, bool keep_pragmas);

// C++ for OpenCL, in which clang checks the address spaces. It is never run.
// The caller defines __THREAD as the space that stands for `thread`.
std::string rewrite_as_opencl(const Tokens& tokens, const std::vector<Kernel>& kernels);

}  // namespace anodize::simulator
