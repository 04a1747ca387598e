#include "pipelines.h"

#include <algorithm>

#include "recipes.h"

namespace anodize {
namespace {

// A kernel takes 0.2 to 0.8 s on a phone. A program with no more than this compiles them all at
// load, where a failure is easiest to handle.
constexpr size_t kMostKernelsAtLoad = 10;

std::vector<const schema::Macro*> macros_of(const schema::Kernel& kernel) {
  std::vector<const schema::Macro*> macros;
  if (kernel.macros()) {
    macros.assign(kernel.macros()->begin(), kernel.macros()->end());
  }
  return macros;
}

Error check_compiled(const schema::Kernel& kernel, const Compiled& compiled) {
  REQUIRE(compiled.failure.empty(), NotSupported, "the kernel %s does not compile on %s: %s",
          kernel.entry()->c_str(), Device::get().name.c_str(), compiled.failure.c_str());
  return Error::Ok;
}

void drop_repeats(std::vector<uint32_t>& kernels) {
  auto end = kernels.begin();
  for (uint32_t kernel : kernels) {
    if (std::find(kernels.begin(), end, kernel) == end) {
      *end++ = kernel;
    }
  }
  kernels.erase(end, kernels.end());
}

}  // namespace

Error Pipelines::load(const schema::Program& program, const Expressions& values,
                      std::vector<uint32_t> certain, const std::vector<uint32_t>& possible) {
  program_ = &program;
  fixed_.resize(program.kernels()->size());
  deferred_.resize(fixed_.size());
  const auto is_specialized = [&](uint32_t kernel) {
    const auto is_known = [&](const auto* macro) { return values.is_fixed(macro->value()); };
    return !std::ranges::all_of(macros_of(*program.kernels()->Get(kernel)), is_known);
  };
  std::vector<uint32_t> all = certain;
  all.insert(all.end(), possible.begin(), possible.end());
  drop_repeats(all);
  std::erase_if(all, is_specialized);
  std::erase_if(certain, is_specialized);
  backlog_ = std::make_shared<std::vector<Recipe>>(recipes_for(program, all, values));
  for (size_t job = 0; job < all.size(); ++job) {
    deferred_[all[job]] = &(*backlog_)[job];
  }
  TRY(fetch(all.size() <= kMostKernelsAtLoad ? all : certain));
  if (std::ranges::any_of(all, [&](uint32_t kernel) { return is_deferred(kernel); })) {
    compile_in_background(backlog_);
  } else {
    backlog_.reset();
  }
  return Error::Ok;
}

Error Pipelines::fetch(std::vector<uint32_t> kernels) {
  drop_repeats(kernels);
  std::vector<const Recipe*> recipes;
  for (uint32_t kernel : kernels) {
    recipes.push_back(deferred_[kernel]);
  }
  const std::vector<Compiled> results = compile(recipes);
  for (size_t job = 0; job < kernels.size(); ++job) {
    TRY(check_compiled(*program_->kernels()->Get(kernels[job]), results[job]));
  }
  for (size_t job = 0; job < kernels.size(); ++job) {
    fixed_[kernels[job]] = results[job].pipeline;
    deferred_[kernels[job]] = nullptr;
  }
  return Error::Ok;
}

Result<Pipeline> Pipelines::get(uint32_t index, Expressions& values) {
  if (is_fixed(index)) {
    return fixed_[index];
  }
  const schema::Kernel& kernel = *program_->kernels()->Get(index);
  const auto is_current = [&](int64_t value, const schema::Macro* macro) {
    return value == values.watch(macro->value());
  };
  for (const auto& [candidate, macro_values, pipeline] : specializations_) {
    if (candidate == index && std::equal(macro_values.begin(), macro_values.end(),
                                         kernel.macros()->begin(), is_current)) {
      return pipeline;
    }
  }
  const Recipe recipe = recipe_alone(*program_, index, values);
  const Compiled compiled = compile(std::array{&recipe})[0];
  TRY(check_compiled(kernel, compiled));
  Specialization fresh{index, {}, compiled.pipeline};
  for (const schema::Macro* macro : *kernel.macros()) {
    fresh.macro_values.push_back(values.watch(macro->value()));
  }
  return specializations_.emplace_back(std::move(fresh)).pipeline;
}

}  // namespace anodize
