#include "model.h"

#include <anodize/anodize.h>
#include <executorch/runtime/backend/backend_options_map.h>

#include <stdexcept>

namespace anodize::runner {
namespace {

using executorch::extension::FlatTensorDataMap;
using executorch::extension::MmapDataLoader;
using namespace executorch::runtime;

MmapDataLoader open_file(const std::string& path) {
  return take(MmapDataLoader::from(path.c_str(), MmapDataLoader::MlockConfig::NoMlock),
              "open " + path);
}

}  // namespace

void check(Error error, const std::string& action) {
  if (error != Error::Ok) {
    const std::string reason = *anodize_last_error() ? anodize_last_error() : to_string(error);
    throw std::runtime_error("cannot " + action + ": " + reason);
  }
}

Model::Model(const ModelOptions& options) : file_(open_file(options.path)) {
  DataLoader* loader = &file_;
  if (options.noise_seed) {
    loader = &noise_.emplace(file_, *options.noise_seed);
  } else if (!options.data_path.empty()) {
    data_file_.emplace(open_file(options.data_path));
    data_.emplace(take(FlatTensorDataMap::load(&*data_file_), "read " + options.data_path));
  }
  program_.emplace(take(Program::load(loader, Program::Verification::InternalConsistency),
                        "read " + options.path + " as a .pte"));
}

Method& Model::method(const std::string& name) {
  if (!methods_.contains(name)) {
    const MethodMeta meta = take(program_->method_meta(name.c_str()), "find the method " + name);
    MemoryManager* memory = &*memory_.emplace_back(meta).manager;
    const NamedDataMap* data = data_ ? &*data_ : nullptr;
    BackendOptions<1> ours;
    LoadBackendOptionsMap options;
    if (noise_) {
      data = &*noise_;
      ours.set_option("verify_weights", false);
      options.set_options("AnodizeBackend", ours.view());
    }
    methods_.emplace(name,
                     take(program_->load_method(name.c_str(), memory, nullptr, data, &options),
                          "load the method " + name));
  }
  return methods_.at(name);
}

Model::MethodMemory::MethodMemory(const MethodMeta& meta) {
  for (size_t index = 0; index < meta.num_memory_planned_buffers(); ++index) {
    auto& buffer =
        buffers.emplace_back(take(meta.memory_planned_buffer_size(index), "plan memory"));
    spans.emplace_back(buffer.data(), buffer.size());
  }
  planned.emplace(Span<Span<uint8_t>>(spans.data(), spans.size()));
  manager.emplace(&allocator, &*planned, &temporaries);
}

}  // namespace anodize::runner
