// Calls nothing in Anodize, and has a metal-cpp symbol of its own, as the MLX delegate does.
#include <executorch/runtime/backend/interface.h>
#include <executorch/runtime/kernel/operator_registry.h>

#include <cstdio>

namespace NS::Private::Selector {
const void* s_kretain;
}

int main() {
  using namespace executorch::runtime;
  const BackendInterface* backend = get_backend_class("AnodizeBackend");
  const bool has_kernel = registry_has_op_function("torchao::_linear_fp_act_4bit_weight.out");
  std::printf("%d %d %d\n", backend != nullptr, has_kernel, backend && backend->is_available());
}
