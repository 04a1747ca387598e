// What an executor does once, at load.
#include <algorithm>

#include "executor.h"

namespace anodize {

using schema::Region;

Result<std::unique_ptr<Executor>> Executor::load(Payload payload, Storage storage, Queue& queue) {
  std::unique_ptr<Executor> executor(new Executor(std::move(payload), std::move(storage), queue));
  TRY(executor->values_.load(executor->program(), executor->storage_.context));
  TRY(executor->load_buffers());
  TRY(executor->load_steps());
  TRY(executor->load_pipelines());
  TRY(queue.open());
  executor->own_submission_.reserve(executor->steps_.size());
  return executor;
}

Error Executor::load_buffers() {
  for (const schema::Argument* input : *program().inputs()) {
    TRY(inputs_.emplace_back().buffer.reserve(input->capacity(), input->name()->c_str()));
  }
  for (const schema::Expression* expression : *program().expressions()) {
    if (expression->operation() == schema::Operation::InputElement) {
      inputs_[expression->a()].is_evaluated = true;
    }
  }
  for (const schema::Argument* output : *program().outputs()) {
    TRY(outputs_.emplace_back().reserve(output->capacity(), output->name()->c_str()));
  }
  if (values_.is_fixed(program().arena_length())) {
    TRY(arena_.reserve(values_[program().arena_length()], "scratch memory"));
  }
  TRY(fault_.reserve(sizeof(uint32_t), "fault flag"));
  for (Input& input : inputs_) {
    own_memory_.inputs.push_back(&input.buffer);
  }
  own_memory_.is_on_gpu.resize(inputs_.size());
  for (Buffer& output : outputs_) {
    own_memory_.outputs.push_back(&output);
  }
  for (const auto& state : storage_.states) {
    own_memory_.states.push_back(state.get());
  }
  for (uint32_t index = 0; index < program().states()->size(); ++index) {
    if (const int32_t next = program().states()->Get(index)->next(); next >= 0) {
      counters_.push_back({index, static_cast<uint32_t>(next)});
    }
  }
  own_memory_.fault = &fault_;
  serials_.resize(inputs_.size() + outputs_.size() + storage_.states.size() + 2);
  return placeholder_.reserve(kBufferSlots * kPlaceholderStride, "empty tensor");
}

Error Executor::load_steps() {
  size_t parameter_count = 0;
  for (uint32_t index = 0; index < program().dispatches()->size(); ++index) {
    const schema::Dispatch& dispatch = *program().dispatches()->Get(index);
    if (values_.is_fixed(dispatch.guard()) && values_[dispatch.guard()] == 0) {
      continue;
    }
    steps_.push_back({index, dispatch.guard(), static_cast<uint32_t>(slots_.size())});
    parameter_count += elements(dispatch.parameters()).size();
    for (const schema::Binding* binding : *dispatch.bindings()) {
      const Region region = binding->region();
      const BufferView weights =
          region == Region::Weight ? ET_UNWRAP(weights_of(*binding)) : BufferView{};
      slots_.push_back({region, binding->access() != schema::Access::Read, binding->index(),
                        binding->offset(), binding->length(), weights});
      binds_fault_ |= region == Region::Fault;
      if (region == Region::Input) {
        inputs_[binding->index()].is_bound = true;
      }
    }
  }
  launches_.reserve(steps_.size());
  buffers_.reserve(slots_.size());
  offsets_.reserve(slots_.size());
  parameters_.reserve(parameter_count);
  variables_.reserve(parameter_count);
  used_states_.reserve(slots_.size());
  written_states_.reserve(slots_.size());
  return Error::Ok;
}

Result<BufferView> Executor::weights_of(const schema::Binding& binding) {
  Weights& weights = *storage_.blobs[binding.index()];
  if (values_.is_fixed(binding.offset()) && values_.is_fixed(binding.length())) {
    return weights.view(values_[binding.offset()], values_[binding.length()]);
  }
  REQUIRE(!weights.is_split(), DelegateMemoryAllocationFailed,
          "a blob of weights is longer than %s allows, and cannot be split",
          Device::get().name.c_str());
  return weights.whole();
}

Error Executor::load_pipelines() {
  // The kernels under one guard stay together, so that the background finishes what one kind of
  // call needs before it starts on the next.
  std::vector<uint32_t> certain, possible, guards;
  for (const Step& step : steps_) {
    const uint32_t kernel = program().dispatches()->Get(step.dispatch)->kernel();
    if (values_.is_fixed(step.guard)) {
      certain.push_back(kernel);
    } else if (std::ranges::count(possible, kernel) == 0) {
      const auto place = std::ranges::upper_bound(guards, step.guard);
      possible.insert(possible.begin() + (place - guards.begin()), kernel);
      guards.insert(place, step.guard);
    }
  }
  TRY(pipelines_.load(program(), values_, certain, possible));
  // Each call checks this too, but a GPU that cannot run the model should say so at load.
  for (const Step& step : steps_) {
    const schema::Dispatch& dispatch = *program().dispatches()->Get(step.dispatch);
    if (pipelines_.is_fixed(dispatch.kernel()) && values_.is_fixed(dispatch.threads())) {
      TRY(pipeline_for(dispatch).error());
    }
  }
  return Error::Ok;
}

}  // namespace anodize
