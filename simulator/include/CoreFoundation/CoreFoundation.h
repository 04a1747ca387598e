#pragma once

// Apple's header brings these in, and metal-cpp relies on it.
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

using CFTimeInterval = double;
using CFTypeRef = const void*;
