// Runs one threadgroup at a time on the calling thread.
#pragma once

#include "worker/image.h"

namespace anodize::simulator {

// `variation` picks the order of SIMD groups and lanes, which a correct kernel cannot depend on.
void run_threadgroup(const Image& kernel, const AnodizeThreadgroup& threadgroup,
                     unsigned variation);

}  // namespace anodize::simulator
