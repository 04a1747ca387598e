// A loaded file: what it says about itself, and calls of its methods on a session's stream.
//
// backend/anodize/llm/engine_methods.py writes the methods and constants that this reads.
#pragma once

#include <anodize/stream.h>
#include <anodize/tasks.h>
#include <executorch/extension/module/module.h>

#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "image_rule.h"
#include "status.h"

namespace anodize::text {

using Tokens = std::span<const int32_t>;

// How far a pass may start behind the furthest position that a cache has reached.
struct Rollback {
  size_t positions = 0;
  size_t capacity = 0;  // until the cache has gone further than this, it may start anywhere
};

// A state as [outer, slots, ...], whose slots fill in order of position.
struct Layout {
  size_t outer = 1;
  size_t slots = 1;
  bool is_overwritten = true;  // false if each position has a slot of its own
};

// The inputs of the method `sample`, for each row of the latest pass.
struct SamplerInputs {
  std::vector<uint32_t> masks;  // [rows, 2, words]: the tokens to penalize, and those allowed
  std::vector<uint32_t> keys;   // [rows, 2], of the random numbers
  struct Settings {
    float penalty, temperature, top_k, top_p, min_p;
  } settings;
};

// One row of its output.
struct Choice {
  enum class Outcome : int64_t { Chosen, NotANumber, NoneAllowed };
  int64_t token;
  Outcome outcome;
};

// An input of a method: its elements, and its sizes.
struct Input {
  template <typename Element>
  Input(const Element* data, std::initializer_list<size_t> sizes)
      : data(data), element_size(sizeof(Element)), sizes(sizes) {}

  const void* data;
  size_t element_size;
  std::initializer_list<size_t> sizes;
};

// Where a method's result goes. It must be just as long.
struct Output {
  template <typename Element>
  Output(Element* data, size_t count)
      : data(data), element_size(sizeof(Element)), size(count * sizeof(Element)) {}
  Output(std::vector<float>& floats) : Output(floats.data(), floats.size()) {}

  void* data;
  size_t element_size, size;
};

class Model {
 public:
  Status open(const char* pte, const char* ptd, int32_t wanted_context, AnodizeTask wanted_task);
  Status expect_task(AnodizeTask wanted) const;

  size_t context = 0;
  size_t max_context = 0;
  size_t chunk = 0;
  size_t vocabulary = 0;
  size_t max_rows = 1;  // of logits from one pass
  std::vector<int32_t> end_tokens;
  // Absent from a file of the first release, which can only go on or start afresh.
  std::optional<Rollback> rollback;
  // Of an embedding model, whose `max_rows` are texts.
  size_t dimensions = 0;
  size_t closing_tokens = 0;
  // Of a speech model, as transcript.cpp reads them.
  std::vector<int64_t> speech_sizes;
  std::vector<int64_t> speech_tokens;
  // Of a model that takes images: the features of a token, and else 0.
  size_t feature_width = 0;
  ImageRule image_rule = {};

  bool samples_on_gpu() const { return sample_ != nullptr; }
  size_t mask_words() const { return (vocabulary + 31) / 32; }
  size_t mark_width() const { return feature_width + 8; }  // as llm/image_tokens.py has it
  Layout layout_of(const AnodizeState& state) const;
  bool is_own_file(const char* path) const;
  Status bytes(const char* method, std::span<const uint8_t>& bytes);
  Status create_stream(AnodizeStream*& stream) const;

  // Each of these submits one call, and sets `ticket` to the number to wait for.
  //
  // A pass leaves the logits of its last `rows` tokens in the stream. With no `tokens`, it takes
  // the first of the latest choices, from where the GPU will put it. In a file with no sampler it
  // waits, and writes `host_logits`. Only a model that takes images reads `marks`.
  Status pass(AnodizeStream* stream, Tokens tokens, size_t position, size_t rows,
              std::span<const float> marks, std::vector<float>& host_logits, uint64_t& ticket);
  Status sample(AnodizeStream* stream, const SamplerInputs& inputs, uint64_t& ticket);

  // Runs another of the task's methods, and waits. One that has no states needs no `stream`.
  Status call(const char* name, AnodizeStream* stream, std::initializer_list<Input> inputs,
              Output output);

  // What finished calls have left.
  static const float* logits(AnodizeStream* stream);
  static const Choice* choices(AnodizeStream* stream);

 private:
  using Method = executorch::runtime::Method;

  Status load(const std::string& ptd);
  bool has_method(std::string_view name) const;
  Status load_method(const char* name, size_t inputs, Method*& method);
  Status read_constants();
  Status read_shapes();
  Status load_embedding();
  Status load_speech();
  Status load_vision();
  Status integers(const char* method, std::vector<int64_t>& values);
  Status execute(Method& method, AnodizeStream* stream, std::span<const AnodizeKept> kept,
                 uint64_t& ticket);

  std::string pte_;
  std::string ptd_;
  std::string name_;  // of this load, for the delegate
  int32_t wanted_context_ = 0;
  AnodizeTask wanted_task_ = ANODIZE_TASK_LANGUAGE;
  int64_t task_ = ANODIZE_TASK_LANGUAGE;
  bool lacks_weights_ = false;
  std::string layouts_;

  // A method has one set of inputs, so sessions take turns to submit. They wait outside the lock.
  std::mutex mutex_;
  std::unique_ptr<executorch::extension::Module> module_;
  Method* step_ = nullptr;  // or `forward`, in a file with no sampler
  Method* sample_ = nullptr;
};

}  // namespace anodize::text

struct AnodizeModel {
  std::shared_ptr<anodize::text::Model> model = std::make_shared<anodize::text::Model>();
};
