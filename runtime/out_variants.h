// ExecuTorch kernels for the operators that a model calls outside the delegate.
#pragma once

#include "errors.h"

namespace anodize {

// Leaves alone any operator that another library has registered.
Error register_out_variants();

}  // namespace anodize
