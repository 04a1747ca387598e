#include "out_operands.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "queue.h"

namespace anodize {
namespace {

using executorch::aten::ScalarType;
using executorch::aten::SizesType;
using executorch::aten::Tensor;
using executorch::runtime::EValue;

bool is_dense(const Tensor& tensor) {
  int64_t stride = 1;
  for (ssize_t dimension = tensor.dim() - 1; dimension >= 0; --dimension) {
    if (tensor.size(dimension) != 1 && tensor.strides()[dimension] != stride) {
      return false;
    }
    stride *= tensor.size(dimension);
  }
  return true;
}

void copy_densely(const Tensor& tensor, uint8_t* target) {
  const auto* source = static_cast<const uint8_t*>(tensor.const_data_ptr());
  const ssize_t width = tensor.element_size();
  for (ssize_t position = 0; position < tensor.numel(); ++position) {
    ssize_t offset = 0;
    ssize_t rest = position;
    for (ssize_t dimension = tensor.dim() - 1; dimension >= 0; --dimension) {
      offset += rest % tensor.size(dimension) * tensor.strides()[dimension];
      rest /= tensor.size(dimension);
    }
    std::memcpy(target + position * width, source + offset * width, width);
  }
}

}  // namespace

Result<Arguments> OutOperands::gather(const schema::Program& program, Arguments stack,
                                      std::span<const int64_t> constants) {
  Stopwatch stopwatch(totals().host_seconds);
  const size_t count = program.inputs()->size() - 1;
  const size_t given = count - constants.size();
  REQUIRE(stack.size() > given, InvalidProgram, "the operator takes %zu arguments and `out`",
          given);
  if (!vectors_) {
    vectors_ = std::make_unique<Vector[]>(count + 1);
  }
  descriptions_.clear();
  arguments_.clear();
  for (size_t index = 0; index < count; ++index) {
    const char* name = program.inputs()->Get(index)->name()->c_str();
    const EValue value = index < given ? *stack[index] : EValue(constants[index - given]);
    descriptions_.push_back(ET_UNWRAP(describe(value, name)));
    TRY(take_bytes(value, name, vectors_[index]));
    arguments_.push_back(&vectors_[index].value);
  }
  descriptions_.push_back(ET_UNWRAP(describe(*stack[given], "out")));
  const size_t fields = descriptions_.size() * sizeof(Description) / sizeof(int64_t);
  vectors_[count].point_at(ScalarType::Long, descriptions_.data(), fields);
  arguments_.push_back(&vectors_[count].value);
  arguments_.push_back(stack[given]);
  return Arguments(arguments_);
}

Result<OutOperands::Description> OutOperands::describe(const EValue& value, const char* name) {
  Description description;
  if (value.isTensor()) {
    const Tensor& tensor = value.toTensor();
    description.number = static_cast<int64_t>(tensor.scalar_type());
    description.rank = tensor.dim();
    std::copy_n(tensor.sizes().begin(), std::min<size_t>(tensor.dim(), kMaxRank),
                description.sizes.begin());
  } else if (value.isInt()) {
    description.number = value.toInt();
  } else {
    REQUIRE(value.isNone(), InvalidArgument, "%s is neither a tensor nor an integer", name);
  }
  return description;
}

Error OutOperands::take_bytes(const EValue& value, const char* name, Vector& bytes) {
  bytes.dense_copy.reset();
  const size_t length = value.isTensor() ? value.toTensor().nbytes() : 0;
  const void* data = length > 0 ? value.toTensor().const_data_ptr() : nullptr;
  REQUIRE(std::in_range<SizesType>(length), InvalidArgument, "%s has more than 2 GiB", name);
  if (data && !is_dense(value.toTensor())) {
    bytes.dense_copy.reset(new (std::nothrow) uint8_t[length]);
    REQUIRE(bytes.dense_copy, MemoryAllocationFailed, "no memory for a dense copy of %s", name);
    copy_densely(value.toTensor(), bytes.dense_copy.get());
    data = bytes.dense_copy.get();
  }
  bytes.point_at(ScalarType::Byte, data, length);
  return Error::Ok;
}

void OutOperands::Vector::point_at(ScalarType dtype, const void* data, size_t count) {
  size = static_cast<SizesType>(count);
  tensor.emplace(dtype, 1, &size, const_cast<void*>(data), &order, &stride);
  value = EValue(Tensor(&*tensor));
}

}  // namespace anodize
