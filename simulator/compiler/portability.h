// Rules for the source that we write today: it keeps to what MLX ships, and to what later versions
// of Metal take. A library is not held to them, so that files already exported keep working.
#pragma once

#include "compiler/tokens.h"

namespace anodize::simulator {

// Throws a CompileError at the first mistake.
void lint_portability(const Tokens& tokens);

}  // namespace anodize::simulator
