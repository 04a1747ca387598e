// Mistakes that Apple's compiler refuses and a C++ compiler accepts, as far as tokens show them.
// Those that need types are found by compiling `rewrite_as_opencl`.
#pragma once

#include "compiler/tokens.h"

namespace anodize::simulator {

// Throws a CompileError for the first mistake.
void lint_tokens(const Tokens& tokens);

}  // namespace anodize::simulator
