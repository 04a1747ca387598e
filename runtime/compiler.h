// Turns source into pipelines, which are kept for the life of the process, by source hash.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "device.h"

namespace anodize {

struct Pipeline {
  MTL::ComputePipelineState* metal = nullptr;
  int64_t max_threads = 0;  // in one threadgroup
};

// It is compiled when one of its functions is first wanted.
struct Library {
  std::string source;
  uint32_t language_version;
  bool has_fast_math;

  std::mutex mutex;  // held while it is compiled
  NS::SharedPtr<MTL::Library> metal;
};

struct Function {
  using Key = std::pair<uint64_t, uint64_t>;

  Function(std::shared_ptr<Library> own, std::string name);

  std::shared_ptr<Library> library;
  std::string entry;
  Key key;  // of the library that it had to itself, so it is the same in any that it shares
};

// All that compiling a kernel needs, so that it can be done after its program is gone.
struct Recipe {
  struct Replacement {
    Function kernel;
    Function probe;
    int64_t threads;
  };

  Function kernel;
  std::optional<Replacement> replacement;  // as the schema describes it
};

// Failure is a value here, since the thread that compiles is not the one that reports.
struct Compiled {
  Pipeline pipeline;
  std::string failure;
};

// In parallel. After a failure, some may be left with neither a pipeline nor a failure.
std::vector<Compiled> compile(std::span<const Recipe* const> recipes);

// One at a time on another thread, whenever nobody has waited for `compile` for a while, and for as
// long as the list lives. A later `compile` finds them done, or meets their failure itself.
void compile_in_background(std::weak_ptr<const std::vector<Recipe>> recipes);

}  // namespace anodize
