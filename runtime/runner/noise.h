// Seeded noise in place of a model's weights, so that a large model can be timed on a machine that
// holds only the head of its .pte. The noise has the dtypes that the kernels read.
#pragma once

#include <executorch/runtime/core/data_loader.h>
#include <executorch/runtime/core/named_data_map.h>

#include <map>
#include <string>

namespace anodize::runner {

using executorch::runtime::Error;
using executorch::runtime::FreeableBuffer;
using executorch::runtime::Result;

// As the .pte's loader it learns each chunk's layout from the payloads that pass through it. As
// the external named data it is then asked for those chunks ahead of the .pte.
class Noise final : public executorch::runtime::DataLoader,
                    public executorch::runtime::NamedDataMap {
 public:
  Noise(const DataLoader& file, uint64_t seed) : file_(file), seed_(seed) {}

  Result<FreeableBuffer> load(size_t offset, size_t size, const SegmentInfo& info) const override;
  // The file may end before its weights. Reads past its end still fail.
  Result<size_t> size() const override { return SIZE_MAX; }

  Result<FreeableBuffer> get_data(std::string_view key) const override;
  Result<uint32_t> get_num_keys() const override { return 0; }
  Result<const char*> get_key(uint32_t) const override { return Error::NotFound; }
  Error load_data_into(std::string_view, void*, size_t) const override { return Error::NotFound; }
  Result<const executorch::runtime::TensorLayout> get_tensor_layout(
      std::string_view) const override {
    return Error::NotFound;
  }

 private:
  struct Layout {
    uint64_t length;
    // By offset. A tensor's noise runs up to the next tensor.
    std::map<uint64_t, executorch::aten::ScalarType> dtypes;
  };

  void learn_layouts(const FreeableBuffer& payload) const;

  const DataLoader& file_;
  uint64_t seed_;
  mutable std::map<std::string, Layout, std::less<>> chunks_;
};

}  // namespace anodize::runner
