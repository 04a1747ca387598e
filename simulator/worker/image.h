// A kernel's shared object, mapped from bytes. dlopen would need a file, and would run
// constructors.
#pragma once

#include <optional>
#include <span>

#include "msl/cpu_abi.h"
#include "system.h"

namespace anodize::simulator {

class Image {
 public:
  explicit Image(std::span<const char> elf);

  decltype(&anodize_entry) entry = nullptr;
  bool needs_fibers = false;  // it has a barrier or a SIMD operation

 private:
  void link(const void* dynamic_section);

  std::optional<Mapping> memory_;
};

}  // namespace anodize::simulator
