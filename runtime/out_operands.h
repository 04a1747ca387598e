// An out variant's arguments, in the form that its program takes: the bytes of each, dense and
// row-major, and then one tensor that describes them all and `out`.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "expressions.h"

namespace anodize {

class OutOperands {
 public:
  // The program's inputs and its output. They are valid until the next call, and point into
  // `stack`, which holds the schema's arguments and then `out`.
  Result<Arguments> gather(const schema::Program& program, Arguments stack,
                           std::span<const int64_t> constants);

 private:
  // As in backend/anodize/ops/family.py.
  static constexpr size_t kMaxRank = 4;
  static constexpr int64_t kAbsent = -1;
  struct Description {
    int64_t number = kAbsent;  // an integer's value, or a tensor's dtype
    int64_t rank = 0;
    std::array<int64_t, kMaxRank> sizes = {1, 1, 1, 1};
  };

  // A one-dimensional tensor over memory that it does not own.
  struct Vector {
    void point_at(executorch::aten::ScalarType dtype, const void* data, size_t count);

    executorch::aten::SizesType size = 0;
    executorch::aten::StridesType stride = 1;
    executorch::aten::DimOrderType order = 0;
    std::optional<executorch::aten::TensorImpl> tensor;
    executorch::runtime::EValue value;
    std::unique_ptr<uint8_t[]> dense_copy;  // of a strided operand
  };

  static Result<Description> describe(const executorch::runtime::EValue& value, const char* name);
  static Error take_bytes(const executorch::runtime::EValue& value, const char* name,
                          Vector& bytes);

  std::vector<Description> descriptions_;
  std::unique_ptr<Vector[]> vectors_;
  std::vector<executorch::runtime::EValue*> arguments_;
};

}  // namespace anodize
