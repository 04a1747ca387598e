// Puts the source of a program's kernels together.
#pragma once

#include <vector>

#include "compiler.h"
#include "expressions.h"

namespace anodize {

// In a library of its own, with its macros' present values.
Recipe recipe_alone(const schema::Program& program, uint32_t kernel, const Expressions& values);

// In the libraries that the program has them share. A library's source depends only on the program
// and the device, and not on which kernels are wanted, so that the system's cache knows it again.
std::vector<Recipe> recipes_for(const schema::Program& program, std::span<const uint32_t> kernels,
                                const Expressions& values);

}  // namespace anodize
