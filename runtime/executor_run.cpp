// What an executor does for each call.
#include <algorithm>
#include <cstring>
#include <utility>

#include "arguments.h"
#include "executor.h"

namespace anodize {
namespace {

size_t bytes_of(const executorch::runtime::EValue& value) {
  return value.isTensor() ? value.toTensor().nbytes() : 0;
}

// Asking Metal for a buffer's address is Metal's time, so it is taken out of the host's.
uint8_t* contents(const Buffer& buffer) {
  Stopwatch stopwatch(totals().host_seconds, -1);
  return buffer.data();
}

}  // namespace

Error Executor::run(Arguments arguments, bool time_each) {
  REQUIRE(arguments.size() == inputs_.size() + outputs_.size(), InvalidArgument,
          "the call has %zu arguments, and the program has %zu inputs and %zu outputs",
          arguments.size(), inputs_.size(), outputs_.size());
  const Arguments outputs = arguments.subspan(inputs_.size());
  TRY(prepare(arguments.first(inputs_.size()), outputs));

  // Nothing has been written so far. From here on, a failure may leave states half written.
  Error error = time_each ? queue_.run_timed(launches_) : queue_.run(launches_);
  if (error == Error::Ok) {
    error = finish(outputs);
  }
  if (error != Error::Ok) {
    for (State* state : written_states_) {
      state->is_spoiled = true;
    }
  }
  return error;
}

Error Executor::run_in_place(Arguments arguments) {
  takes_loans_ = true;
  const Error error = run(arguments);
  takes_loans_ = false;
  std::ranges::fill(loans_, Loan());
  return error;
}

Error Executor::prepare(Arguments inputs, Arguments outputs) {
  Stopwatch stopwatch(totals().host_seconds);
  TRY(accept_inputs(program(), inputs, values_));
  TRY(shape_outputs(program(), outputs, values_));

  TRY(arena_.reserve(values_[program().arena_length()], "scratch memory"));
  for (size_t index = 0; index < outputs.size(); ++index) {
    TRY(outputs_[index].reserve(bytes_of(*outputs[index]), "output"));
  }
  for (size_t index = 0; index < inputs.size(); ++index) {
    if (const size_t length = bytes_of(*inputs[index])) {
      const auto* bytes = static_cast<const uint8_t*>(inputs[index]->toTensor().const_data_ptr());
      if (!takes_loans_ || !loans_[index].take({bytes, length})) {
        TRY(inputs_[index].reserve(length, "input"));
        std::memcpy(contents(inputs_[index]), bytes, length);
      }
    }
  }
  if (program().faults()->size() > 0) {
    std::memset(contents(fault_), 0, sizeof(uint32_t));
  }

  launches_.clear();
  written_states_.clear();
  for (const Step& step : steps_) {
    if (values_[step.guard] != 0) {
      TRY(plan(step));
    }
  }
  return Error::Ok;
}

Error Executor::plan(const Step& step) {
  const schema::Dispatch& dispatch = *program().dispatches()->Get(step.dispatch);
  const auto grid = elements(dispatch.threadgroups());
  for (uint32_t extent : {grid[0], grid[1], grid[2], dispatch.threads()}) {
    if (values_[extent] == 0) {
      return Error::Ok;
    }
    REQUIRE(std::in_range<uint32_t>(values_[extent]), InvalidArgument,
            "these inputs give \"%s\" a grid of %" PRId64, label(dispatch), values_[extent]);
  }

  const size_t slot_count = dispatch.bindings()->size();
  const auto parameters = elements(dispatch.parameters());
  Launch launch{
      .dispatch = step.dispatch,
      .pipeline = ET_UNWRAP(pipeline_for(dispatch)).metal,
      .buffers = std::span(buffers_).subspan(step.first_slot, slot_count),
      .offsets = std::span(offsets_).subspan(step.first_slot, slot_count),
      .parameters = std::span(parameters_).subspan(step.first_parameter, parameters.size()),
      .threadgroups = MTL::Size(values_[grid[0]], values_[grid[1]], values_[grid[2]]),
      .threads = static_cast<NS::UInteger>(values_[dispatch.threads()]),
      .bound_bytes = 0,
      .gpu_seconds = 0,
  };
  for (size_t position = 0; position < slot_count; ++position) {
    TRY(bind(slots_[step.first_slot + position], launch, position));
  }
  for (size_t position = 0; position < parameters.size(); ++position) {
    const int64_t value = values_[parameters[position]];
    REQUIRE(std::in_range<int32_t>(value), InvalidArgument,
            "parameter %zu of \"%s\" is %" PRId64 ", which does not fit 32 bits", position,
            label(dispatch), value);
    launch.parameters[position] = static_cast<int32_t>(value);
  }
  launches_.push_back(launch);
  return Error::Ok;
}

Error Executor::bind(const Slot& slot, Launch& launch, size_t position) {
  const bool is_lent = slot.loan && slot.loan->pages.metal();
  const Window window = is_lent ? Window{&slot.loan->pages, -slot.loan->start} : slot.window;
  // Unsigned, so that a negative offset or length is out of bounds.
  const uint64_t offset = values_[slot.offset] - window.origin;
  const uint64_t length = values_[slot.length];
  if (length == 0) {
    launch.buffers[position] = placeholder_.metal();
    launch.offsets[position] = position * kPlaceholderStride;
    return Error::Ok;
  }
  const Buffer& buffer = *window.buffer;
  REQUIRE(offset % Buffer::kAlignment == 0 && offset <= buffer.length() &&
              length <= buffer.length() - offset,
          InvalidProgram,
          "binding %zu of \"%s\" (%" PRId64 " bytes at offset %" PRId64
          ") is misaligned or outside its buffer of %zu bytes",
          position, label(*program().dispatches()->Get(launch.dispatch)), values_[slot.length],
          values_[slot.offset], buffer.length());
  if (slot.state) {
    REQUIRE(!slot.state->is_spoiled, InvalidState,
            "an earlier call failed and may have left \"%s\" half written: reset the state, or "
            "load the program again",
            slot.state->name.c_str());
    if (slot.writes) {
      written_states_.push_back(slot.state);
    }
  }
  launch.buffers[position] = buffer.metal();
  launch.offsets[position] = offset;
  launch.bound_bytes += length;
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

Error Executor::finish(Arguments outputs) {
  Stopwatch stopwatch(totals().host_seconds);
  const auto& faults = *program().faults();
  if (faults.size() > 0) {
    uint32_t fault;
    std::memcpy(&fault, contents(fault_), sizeof fault);
    REQUIRE(fault == 0, InvalidArgument, "%s",
            fault <= faults.size() ? faults[fault - 1]->c_str() : "a kernel reported a fault");
  }
  for (size_t index = 0; index < outputs.size(); ++index) {
    if (const size_t length = bytes_of(*outputs[index])) {
      std::memcpy(outputs[index]->toTensor().mutable_data_ptr(), contents(outputs_[index]), length);
    }
  }
  return Error::Ok;
}

const char* Executor::label(const schema::Dispatch& dispatch) const {
  return program().texts()->Get(dispatch.label())->c_str();
}

}  // namespace anodize
