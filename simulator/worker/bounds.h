// Answers the calls that ASan puts before each access of a sanitized kernel.
#pragma once

#include <cstddef>
#include <span>

namespace anodize::simulator {

// One argument of a dispatch. It has a mapping of its buffer to itself, so an address tells which
// argument it came from, even where it has strayed into the next tensor.
struct Bounds {
  size_t slot;
  std::span<const char> mapping;
  std::span<const char> allowed;
};

// For the kernels that this thread runs from now on.
void set_bounds(std::span<const Bounds> bounds);

}  // namespace anodize::simulator
