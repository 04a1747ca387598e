// A session's layer states, and the text that they hold. It works out the least that must be
// computed to bring them to another text.
//
// After any failure of the runtime it is empty, so the next text is computed from its start.
#pragma once

#include <atomic>

#include "images.h"

namespace anodize::text {

// The states that cannot go back far, as they were when the cache held `length` tokens.
struct Checkpoint {
  size_t length = 0;
  size_t furthest = 0;
  std::vector<uint8_t> bytes;
};

class Cache {
 public:
  explicit Cache(std::shared_ptr<Model> model) : model_(std::move(model)) {}
  ~Cache() { anodize_stream_destroy(stream_); }
  Status open() { return model_->create_stream(stream_); }

  Model& model() const { return *model_; }
  Tokens tokens() const { return tokens_; }

  // How many tokens of `text` need not be computed for its logits.
  size_t reusable(Tokens text) const;
  // How many tokens can be added now and taken back later, at no cost.
  size_t undoable() const;

  // Gives up what `text` does not begin with, so that no saved file will hold it.
  void drop_all_but(Tokens text);

  // Submits passes, up to the one that gives the logits after `text` and after each token of
  // `draft`. It keeps a checkpoint if it comes by that position.
  Status compute(Tokens text, Tokens draft, size_t checkpoint, std::atomic<bool>& is_cancelled);
  // Whether `compute` would have nothing to do for `text` and no draft.
  bool has_logits_after(Tokens text) const;
  // Waits for those logits, and sets `logits` to them.
  Status read_logits(std::span<const float>& logits);

  // Chooses on the GPU from each row of the latest logits. With `runs_ahead`, the pass for the
  // first choice is committed before the wait.
  Status choose(const SamplerInputs& inputs, bool runs_ahead, std::vector<Choice>& choices);

  // Runs another of the task's methods. It may write states that every pass reads, such as what a
  // model has heard, so the cached text is dropped. Any later failure loses what it wrote.
  Status call(const char* method, std::initializer_list<Input> inputs, Output output);

  // Waits for the GPU. A failure only empties the cache.
  void settle() { (void)wait(latest_); }
  void clear();

  // Of the texts that it is given. Two texts agree only as far as their images do.
  Images images;

 private:
  friend class SavedSession;

  // Where the cache can go on from, at or before a position.
  struct Start {
    size_t position;
    const Checkpoint* checkpoint;
  };
  size_t shared_with(Tokens text) const;
  Start start_for(Tokens text) const;
  void go_back(Start start);
  // Whether some state has no slot of its own for each position.
  bool overwrites() const { return count_bytes(1, false) > 0; }
  // Goes back, if it must, to where no state or checkpoint has a trace of dropped text.
  void leave_dropped_text();
  Status pass(Tokens tokens, size_t rows);
  Status keep_checkpoint();
  Status wait(uint64_t ticket);
  Status clearing_on_failure(Status status);

  // The bytes that matter when the cache has been as long as `furthest`: those of all the states,
  // or only of the ones that a checkpoint holds.
  struct Run {
    size_t state, offset, length;
  };
  std::vector<Run> runs(size_t furthest, bool all) const;
  uint8_t* bytes_of(const Run& run);
  size_t count_bytes(size_t furthest, bool all) const;
  void copy_in(size_t furthest, bool all, const uint8_t* source);

  std::shared_ptr<Model> model_;
  AnodizeStream* stream_ = nullptr;
  uint64_t latest_ = 0;  // the ticket of the latest call

  std::vector<int32_t> tokens_;  // whose passes have been submitted, by `Images::key`
  size_t furthest_ = 0;          // the most tokens since the last start at position 0
  size_t dropped_ = 0;           // until tokens_ is this long, states may hold dropped text
  bool has_logits_ = false;      // one row, after all of tokens_
  std::vector<float> marks_, host_logits_;
  std::vector<Checkpoint> checkpoints_;  // shortest first, all of them prefixes of tokens_
};

}  // namespace anodize::text
