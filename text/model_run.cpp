// Calls of a model's methods. Inputs are written where the method keeps them, with no other copy.
#include <executorch/runtime/core/exec_aten/util/tensor_util.h>

#include <algorithm>
#include <cstring>

#include "model.h"

namespace anodize::text {
namespace {

using executorch::aten::ScalarType;
using executorch::aten::SizesType;
using executorch::aten::Tensor;
using namespace executorch::runtime;

enum Slot : uint32_t { kLogits, kChoices };

// Gives an input its sizes, and sets `data` to its memory.
Status shape(Method& method, size_t index, std::initializer_list<size_t> sizes, size_t element_size,
             void*& data) {
#pragma clang diagnostic ignored "-Wdeprecated-declarations"
  const Tensor& tensor = method.mutable_input(index).toTensor();
  std::array<SizesType, 3> narrowed;
  std::ranges::copy(sizes, narrowed.begin());
  EXPECT(static_cast<size_t>(tensor.element_size()) == element_size &&
             resize_tensor(tensor, {narrowed.data(), sizes.size()}) == Error::Ok,
         BAD_FILE, "input %zu of the method %s does not suit the model's task", index,
         method.method_meta().name());
  data = tensor.mutable_data_ptr();
  return ANODIZE_OK;
}

template <typename Element>
Status shape(Method& method, size_t index, std::initializer_list<size_t> sizes, Element*& data) {
  void* memory;
  PASS(shape(method, index, sizes, sizeof(Element), memory));
  data = static_cast<Element*>(memory);
  return ANODIZE_OK;
}

template <typename Element>
void widen(const Tensor& tensor, std::vector<float>& floats) {
  const Element* first = tensor.const_data_ptr<Element>();
  floats.assign(first, first + tensor.numel());
}

}  // namespace

Status Model::pass(AnodizeStream* stream, Tokens tokens, size_t position, size_t rows,
                   std::span<const float> marks, std::vector<float>& host_logits,
                   uint64_t& ticket) {
  std::lock_guard lock(mutex_);
  int64_t *ids, *start, *unread;
  PASS(shape(*step_, 0, {1, std::max<size_t>(tokens.size(), 1)}, ids));
  PASS(shape(*step_, 1, {1}, start));
  std::ranges::copy(tokens, ids);
  *start = position;
  const Tensor& output = step_->get_output(0).toTensor();
  if (samples_on_gpu()) {
    PASS(shape(*step_, 2, {rows}, unread));
    if (feature_width > 0) {
      float* marked;
      PASS(shape(*step_, 3, {marks.size() / mark_width(), mark_width()}, marked));
      std::ranges::copy(marks, marked);
    }
    const AnodizeKept kept[] = {{output.const_data_ptr(), kLogits}, {ids, kChoices}};
    return execute(*step_, stream, {kept, tokens.empty() ? 2u : 1u}, ticket);
  }
  PASS(execute(*step_, stream, {}, ticket));
  EXPECT(static_cast<size_t>(output.numel()) == vocabulary, BAD_FILE,
         "%s does not give a language model's logits", pte_.c_str());
  if (output.scalar_type() == ScalarType::Half) {
    widen<executorch::aten::Half>(output, host_logits);
  } else if (output.scalar_type() == ScalarType::BFloat16) {
    widen<executorch::aten::BFloat16>(output, host_logits);
  } else {
    widen<float>(output, host_logits);
  }
  return ANODIZE_OK;
}

Status Model::sample(AnodizeStream* stream, const SamplerInputs& inputs, uint64_t& ticket) {
  std::lock_guard lock(mutex_);
  const size_t rows = inputs.keys.size() / 2;
  float *logits, *settings;
  uint32_t *masks, *keys;
  PASS(shape(*sample_, 0, {rows, vocabulary}, logits));
  PASS(shape(*sample_, 1, {rows, 2, mask_words()}, masks));
  PASS(shape(*sample_, 2, {rows, 2}, keys));
  PASS(shape(*sample_, 3, {sizeof inputs.settings / sizeof(float)}, settings));
  std::ranges::copy(inputs.masks, masks);
  std::ranges::copy(inputs.keys, keys);
  std::memcpy(settings, &inputs.settings, sizeof inputs.settings);
  const AnodizeKept kept[] = {{logits, kLogits},
                              {sample_->get_output(0).toTensor().const_data_ptr(), kChoices}};
  return execute(*sample_, stream, kept, ticket);
}

Status Model::call(const char* name, AnodizeStream* stream, std::initializer_list<Input> inputs,
                   Output output) {
  std::lock_guard lock(mutex_);
  Method& method = **module_->method(name);
  size_t index = 0;
  for (const Input& input : inputs) {
    void* memory;
    PASS(shape(method, index, input.sizes, input.element_size, memory));
    std::memcpy(memory, input.data, method.mutable_input(index++).toTensor().nbytes());
  }
  anodize_clear_error();
  uint64_t ticket;
  PASS(stream ? execute(method, stream, {}, ticket) : status_of(method.execute()));
  const Tensor& result = method.get_output(0).toTensor();
  EXPECT(static_cast<size_t>(result.element_size()) == output.element_size &&
             result.nbytes() == output.size,
         BAD_FILE, "the result of the method %s does not suit the model's task", name);
  std::memcpy(output.data, result.const_data_ptr(), output.size);
  return ANODIZE_OK;
}

Status Model::execute(Method& method, AnodizeStream* stream, std::span<const AnodizeKept> kept,
                      uint64_t& ticket) {
  anodize_clear_error();
  anodize_stream_enter(stream, kept.data(), kept.size());
  const Error error = method.execute();
  ticket = anodize_stream_leave(stream);
  return status_of(error);
}

const float* Model::logits(AnodizeStream* stream) {
  return static_cast<const float*>(anodize_stream_slot(stream, kLogits));
}

const Choice* Model::choices(AnodizeStream* stream) {
  return static_cast<const Choice*>(anodize_stream_slot(stream, kChoices));
}

}  // namespace anodize::text
