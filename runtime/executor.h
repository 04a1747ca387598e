// Runs one program: checks a call, turns it into launches, and copies its inputs and outputs.
//
// It knows nothing of delegates or named data. The caller holds an autorelease pool, and lets one
// call at a time reach an executor and the states that it shares.
#pragma once

#include <memory>
#include <vector>

#include "expressions.h"
#include "pipelines.h"
#include "queue.h"
#include "storage.h"

namespace anodize {

class Executor {
 public:
  static Result<std::unique_ptr<Executor>> load(Payload payload, Storage storage);

  // Allocates only when a call needs more than the program reserved, or a new specialization.
  // With `time_each`, every launch runs alone and records its time.
  Error run(Arguments arguments, bool time_each = false);

  // The same, but the GPU reads large inputs where they lie, if Metal allows. Nothing refers to
  // them after the call.
  Error run_in_place(Arguments arguments);

  const schema::Program& program() const { return payload_.program(); }
  std::span<const Launch> latest_launches() const { return launches_; }

 private:
  // Each slot has its own part of the placeholder, since a kernel's arguments may not alias.
  static constexpr size_t kPlaceholderStride = 256;

  // What a call needs of a dispatch and of a binding, gathered so that it reads little memory.
  struct Step {
    uint32_t dispatch;
    uint32_t guard;
    uint32_t first_slot;
    uint32_t first_parameter;
  };
  struct Slot {
    Window window;
    uint32_t offset;   // expression
    uint32_t length;   // expression
    State* state;      // null in any other region
    const Loan* loan;  // null unless it is an input
    bool writes;
  };

  Executor(Payload payload, Storage storage)
      : payload_(std::move(payload)), storage_(std::move(storage)) {}

  Error load_buffers();
  Error load_steps();
  Error load_pipelines();
  Result<Window> window_of(const schema::Binding& binding);

  Error prepare(Arguments inputs, Arguments outputs);
  Error plan(const Step& step);
  Error bind(const Slot& slot, Launch& launch, size_t position);
  Result<Pipeline> pipeline_for(const schema::Dispatch& dispatch);
  Error finish(Arguments outputs);
  const char* label(const schema::Dispatch& dispatch) const;

  Payload payload_;
  Storage storage_;
  Expressions values_;
  Pipelines pipelines_;
  Queue queue_;

  std::vector<Buffer> inputs_;
  std::vector<Loan> loans_;  // by input: one that is taken stands in for the buffer
  bool takes_loans_ = false;
  std::vector<Buffer> outputs_;
  Buffer arena_;
  Buffer fault_;
  Buffer placeholder_;  // stands in for an empty tensor: Metal has no empty buffer

  std::vector<Step> steps_;  // the dispatches that can run on this device
  std::vector<Slot> slots_;

  // The present call. Its launches point into the three lists that follow.
  std::vector<Launch> launches_;
  std::vector<const MTL::Buffer*> buffers_;
  std::vector<NS::UInteger> offsets_;
  std::vector<int32_t> parameters_;
  std::vector<State*> written_states_;
};

}  // namespace anodize
