// Turns the steps that a call runs into checked launches.
//
// From one token to the next, little but a position differs. So planning watches each value that it
// uses, other than a parameter, and a plan is kept until one of those values or a buffer changes.
#include <utility>

#include "executor.h"

namespace anodize {
namespace {

template <typename Element>
std::span<Element> extend(std::vector<Element>& list, size_t count) {
  list.resize(list.size() + count);
  return std::span(list).last(count);
}

}  // namespace

// True if they are those of the latest call.
bool Executor::note_buffers(const Memory& memory) {
  bool are_same = true;
  auto noted = serials_.begin();
  const auto note = [&](const Buffer& buffer, bool matters = true) {
    are_same &= std::exchange(*noted++, buffer.serial()) == buffer.serial() || !matters;
  };
  for (size_t index = 0; index < inputs_.size(); ++index) {
    note(*memory.inputs[index], inputs_[index].is_bound);
  }
  for (const Buffer* output : memory.outputs) {
    note(*output);
  }
  for (const State* state : memory.states) {
    note(state->buffer);
  }
  note(*memory.fault, binds_fault_);
  note(arena_);
  return are_same;
}

// False if the call needs a new plan, or has a fault that planning will name.
bool Executor::reuse_plan() {
  if (!has_plan_ || values_.watched_have_changed()) {
    return false;
  }
  for (const auto [expression, position] : variables_) {
    if (!std::in_range<int32_t>(values_[expression])) {
      return false;
    }
    parameters_[position] = static_cast<int32_t>(values_[expression]);
  }
  return true;
}

// All that the call lacks together, so that they compile in parallel.
Error Executor::fetch_deferred_kernels() {
  std::vector<uint32_t> lacking;
  for (const Step& step : steps_) {
    if (values_[step.guard] != 0) {
      const uint32_t kernel = program().dispatches()->Get(step.dispatch)->kernel();
      if (pipelines_.is_deferred(kernel)) {
        lacking.push_back(kernel);
      }
    }
  }
  return lacking.empty() ? Error::Ok : pipelines_.fetch(lacking);
}

Error Executor::plan(const Memory& memory) {
  has_plan_ = false;
  launches_.clear();
  buffers_.clear();
  offsets_.clear();
  parameters_.clear();
  variables_.clear();
  used_states_.clear();
  written_states_.clear();
  TRY(fetch_deferred_kernels());
  values_.start_watching();
  for (const Step& step : steps_) {
    if (values_.watch(step.guard) != 0) {
      TRY(plan(step, memory));
    }
  }
  divide_into_batches(launches_);
  has_plan_ = true;
  return Error::Ok;
}

Error Executor::plan(const Step& step, const Memory& memory) {
  const schema::Dispatch& dispatch = *program().dispatches()->Get(step.dispatch);
  const auto grid = elements(dispatch.threadgroups());
  for (uint32_t extent : {grid[0], grid[1], grid[2], dispatch.threads()}) {
    if (values_.watch(extent) == 0) {
      return Error::Ok;
    }
    REQUIRE(std::in_range<uint32_t>(values_[extent]), InvalidArgument,
            "these inputs give \"%s\" a grid of %" PRId64, label(dispatch), values_[extent]);
  }
  const MTL::Size threadgroups(values_[grid[0]], values_[grid[1]], values_[grid[2]]);
  const NS::UInteger threads = values_[dispatch.threads()];
  // A thread's position in the grid has 32 bits.
  REQUIRE(threadgroups.width * threads <= UINT32_MAX, InvalidArgument,
          "these inputs give \"%s\" a grid of %zu threads in a row", label(dispatch),
          threadgroups.width * threads);

  const size_t slot_count = dispatch.bindings()->size();
  const auto parameters = elements(dispatch.parameters());
  const size_t first_parameter = parameters_.size();
  Launch launch{
      .dispatch = step.dispatch,
      .pipeline = ET_UNWRAP(pipeline_for(dispatch)).metal,
      .buffers = extend(buffers_, slot_count),
      .offsets = extend(offsets_, slot_count),
      .parameters = extend(parameters_, parameters.size()),
      .threadgroups = threadgroups,
      .threads = threads,
  };
  uint64_t weight_bytes = 0;
  for (size_t position = 0; position < slot_count; ++position) {
    const Slot& slot = slots_[step.first_slot + position];
    TRY(bind(slot, view_of(slot, memory), launch, position));
    (slot.region == schema::Region::Weight ? weight_bytes : launch.bytes) += values_[slot.length];
  }
  // A token reads little of an embedding table, or of a stack of experts.
  const uint64_t traffic = values_[dispatch.traffic()];
  launch.bytes += traffic > 0 ? std::min(weight_bytes, traffic) : weight_bytes;
  for (size_t position = 0; position < parameters.size(); ++position) {
    const int64_t value = values_[parameters[position]];
    REQUIRE(std::in_range<int32_t>(value), InvalidArgument,
            "parameter %zu of \"%s\" is %" PRId64 ", which does not fit 32 bits", position,
            label(dispatch), value);
    launch.parameters[position] = static_cast<int32_t>(value);
    if (!values_.is_fixed(parameters[position])) {
      variables_.push_back(
          {parameters[position], static_cast<uint32_t>(first_parameter + position)});
    }
  }
  launches_.push_back(launch);
  return Error::Ok;
}

BufferView Executor::view_of(const Slot& slot, const Memory& memory) const {
  switch (slot.region) {
    case schema::Region::Input: {
      const Loan& loan = inputs_[slot.index].loan;
      return loan.pages.metal() ? BufferView{&loan.pages, -loan.start}
                                : BufferView{memory.inputs[slot.index]};
    }
    case schema::Region::Output:
      return {memory.outputs[slot.index]};
    case schema::Region::State:
      return {&memory.states[slot.index]->buffer};
    case schema::Region::Arena:
      return {&arena_};
    case schema::Region::Fault:
      return {memory.fault};
    case schema::Region::Weight:
      return slot.weights;
  }
}

Error Executor::bind(const Slot& slot, const BufferView& view, Launch& launch, size_t position) {
  // Unsigned, so that a negative offset or length is out of bounds.
  const uint64_t offset = values_.watch(slot.offset) - view.origin;
  const uint64_t length = values_.watch(slot.length);
  if (length == 0) {
    launch.buffers[position] = placeholder_.metal();
    launch.offsets[position] = position * kPlaceholderStride;
    return Error::Ok;
  }
  const Buffer& buffer = *view.buffer;
  REQUIRE(offset % Buffer::kAlignment == 0 && offset <= buffer.length() &&
              length <= buffer.length() - offset,
          InvalidProgram,
          "binding %zu of \"%s\" (%" PRId64 " bytes at offset %" PRId64
          ") is misaligned or outside its buffer of %zu bytes",
          position, label(*program().dispatches()->Get(launch.dispatch)), values_[slot.length],
          values_[slot.offset], buffer.length());
  if (slot.region == schema::Region::State) {
    used_states_.push_back(slot.index);
    if (slot.writes) {
      written_states_.push_back(slot.index);
    }
  }
  launch.buffers[position] = buffer.metal();
  launch.offsets[position] = offset;
  return Error::Ok;
}

// Metal drops a dispatch with too many threads, and reports nothing.
Result<Pipeline> Executor::pipeline_for(const schema::Dispatch& dispatch) {
  const Pipeline pipeline = ET_UNWRAP(pipelines_.get(dispatch.kernel(), values_));
  const int64_t threads = values_[dispatch.threads()];
  REQUIRE(threads <= pipeline.max_threads, NotSupported,
          "\"%s\" needs %" PRId64 " threads in a threadgroup, and %s allows it %" PRId64,
          label(dispatch), threads, Device::get().name.c_str(), pipeline.max_threads);
  return pipeline;
}

const char* Executor::label(const schema::Dispatch& dispatch) const {
  return program().texts()->Get(dispatch.label())->c_str();
}

}  // namespace anodize
