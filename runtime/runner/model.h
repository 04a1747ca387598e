// A .pte, loaded through ExecuTorch's own API. Unlike the library, the runner throws on failure.
#pragma once

#include <executorch/extension/data_loader/mmap_data_loader.h>
#include <executorch/extension/flat_tensor/flat_tensor_data_map.h>
#include <executorch/extension/memory_allocator/malloc_memory_allocator.h>
#include <executorch/runtime/executor/program.h>

#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "noise.h"

namespace anodize::runner {

// Throws unless `error` is Ok. The message is Anodize's, if it has one.
void check(Error error, const std::string& action);

template <typename Value>
Value take(Result<Value> result, const std::string& action) {
  check(result.error(), action);
  return std::move(*result);
}

struct ModelOptions {
  std::string path;
  std::string data_path;
  std::optional<uint64_t> noise_seed;
};

// ExecuTorch's Module would do, but it cannot be given named data that is not in a file.
class Model {
 public:
  explicit Model(const ModelOptions& options);

  // Loads the method at its first use.
  executorch::runtime::Method& method(const std::string& name);

 private:
  struct MethodMemory {
    explicit MethodMemory(const executorch::runtime::MethodMeta& meta);

    std::vector<std::vector<uint8_t>> buffers;
    std::vector<executorch::runtime::Span<uint8_t>> spans;
    executorch::extension::MallocMemoryAllocator allocator;
    executorch::extension::MallocMemoryAllocator temporaries;
    std::optional<executorch::runtime::HierarchicalAllocator> planned;
    std::optional<executorch::runtime::MemoryManager> manager;
  };

  executorch::extension::MmapDataLoader file_;
  std::optional<executorch::extension::MmapDataLoader> data_file_;
  std::optional<executorch::extension::FlatTensorDataMap> data_;
  std::optional<Noise> noise_;
  std::optional<executorch::runtime::Program> program_;
  std::list<MethodMemory> memory_;
  std::map<std::string, executorch::runtime::Method> methods_;
};

}  // namespace anodize::runner
