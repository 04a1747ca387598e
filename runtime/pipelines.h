// A program's kernels, compiled.
#pragma once

#include <memory>
#include <vector>

#include "compiler.h"
#include "expressions.h"

namespace anodize {

class Pipelines {
 public:
  // `certain` kernels run in every call, and `possible` ones in some. If there are many, the latter
  // are left to the background, in their order. Nothing is done for one with a macro that depends
  // on the call.
  Error load(const schema::Program& program, const Expressions& values,
             std::vector<uint32_t> certain, const std::vector<uint32_t>& possible);

  // Whether no call has needed it since the load left it to the background.
  bool is_deferred(uint32_t kernel) const { return deferred_[kernel] != nullptr; }
  // Compiles them in parallel, unless the background already has.
  Error fetch(std::vector<uint32_t> kernels);

  // The kernel for its macros' present values, which it watches. Their first use compiles it.
  Result<Pipeline> get(uint32_t kernel, Expressions& values);

  bool is_fixed(uint32_t kernel) const { return fixed_[kernel].metal != nullptr; }

 private:
  const schema::Program* program_ = nullptr;
  std::vector<Pipeline> fixed_;  // by kernel; empty if deferred, or if the call specializes it
  std::vector<const Recipe*> deferred_;  // by kernel, into the backlog
  std::shared_ptr<std::vector<Recipe>> backlog_;

  struct Specialization {
    uint32_t kernel;
    std::vector<int64_t> macro_values;
    Pipeline pipeline;
  };
  std::vector<Specialization> specializations_;
};

}  // namespace anodize
