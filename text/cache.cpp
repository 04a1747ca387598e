#include "cache.h"

#include <algorithm>
#include <cstring>

namespace anodize::text {
namespace {

// One for the next turn, and one for a change to the latest message.
constexpr size_t kCheckpoints = 2;

}  // namespace

size_t Cache::shared_with(Tokens text) const {
  const size_t most = std::min(text.size(), tokens_.size());
  size_t shared = 0;
  while (shared < most && images.key(shared, text[shared]) == tokens_[shared]) {
    ++shared;
  }
  return shared;
}

bool Cache::has_logits_after(Tokens text) const {
  return has_logits_ && text.size() == tokens_.size() && shared_with(text) == text.size();
}

size_t Cache::reusable(Tokens text) const {
  return has_logits_after(text) ? text.size() : start_for(text).position;
}

size_t Cache::undoable() const {
  const Rollback limit = model_->rollback.value_or(Rollback{});
  const size_t length = tokens_.size();
  return std::max(limit.positions,
                  std::max(furthest_, length) < limit.capacity ? limit.capacity - length - 1 : 0);
}

// The last token is always computed, for its logits.
Cache::Start Cache::start_for(Tokens text) const {
  const size_t shared = shared_with(text.first(text.size() - 1));
  const Rollback limit = model_->rollback.value_or(Rollback{});
  if (furthest_ <= limit.capacity || furthest_ - shared <= limit.positions) {
    return {shared, nullptr};
  }
  Start start{0, nullptr};
  for (const Checkpoint& checkpoint : checkpoints_) {
    if (checkpoint.length <= shared) {
      start = {checkpoint.length, &checkpoint};
    }
  }
  return start;
}

void Cache::go_back(Start start) {
  if (start.checkpoint) {
    if (wait(latest_) != ANODIZE_OK) {
      return;  // the cache is empty now
    }
    copy_in(start.checkpoint->furthest, false, start.checkpoint->bytes.data());
    furthest_ = dropped_ = start.checkpoint->furthest;
  } else if (start.position == 0 && furthest_ > 0 && overwrites()) {
    // A short text would leave some of the old one in the states.
    clear();
  }
  tokens_.resize(start.position);
  has_logits_ = false;
  std::erase_if(checkpoints_, [&](const Checkpoint& each) { return each.length > start.position; });
}

void Cache::drop_all_but(Tokens text) {
  // A pass that ran ahead of the last reply may have failed since, which is no fault of this text.
  settle();
  if (shared_with(text) == tokens_.size()) {
    return;
  }
  dropped_ = furthest_;
  go_back(start_for(text));
  if (!overwrites()) {
    furthest_ = dropped_ = tokens_.size();
  }
}

void Cache::leave_dropped_text() {
  settle();
  std::erase_if(checkpoints_, [](const Checkpoint& each) { return each.furthest > each.length; });
  if (dropped_ > tokens_.size()) {
    go_back(checkpoints_.empty() ? Start{0, nullptr}
                                 : Start{checkpoints_.back().length, &checkpoints_.back()});
  }
}

Status Cache::compute(Tokens text, Tokens draft, size_t checkpoint,
                      std::atomic<bool>& is_cancelled) {
  if (draft.empty() && has_logits_after(text)) {
    return ANODIZE_OK;
  }
  go_back(start_for(text));
  checkpoint = images.boundary(*model_, checkpoint);
  const bool needs_checkpoints = model_->rollback && model_->rollback->positions < model_->context;
  while (true) {
    const size_t done = tokens_.size();
    const bool is_before_checkpoint = needs_checkpoints && done < checkpoint;
    if (needs_checkpoints && done == checkpoint) {
      PASS(keep_checkpoint());
    }
    const size_t end = std::min(is_before_checkpoint ? checkpoint : text.size(), text.size());
    const size_t furthest = std::min(end, done + model_->chunk);
    const size_t boundary = images.boundary(*model_, furthest);
    EXPECT(boundary > done, BAD_FILE, "a view of an image is longer than the model's chunk");
    const Tokens piece = text.subspan(done, boundary - done);
    if (done + piece.size() == text.size() && piece.size() + draft.size() <= model_->chunk) {
      std::vector<int32_t> last(piece.begin(), piece.end());
      last.insert(last.end(), draft.begin(), draft.end());
      return pass(last, 1 + draft.size());
    }
    // The GPU always has the next piece, but never so much that a cancellation would be slow.
    const uint64_t previous = latest_;
    PASS(pass(piece.first(std::min(piece.size(), text.size() - 1 - done)), 1));
    PASS(wait(previous));
    EXPECT(!is_cancelled.exchange(false), CANCELLED, "the reply was cancelled");
  }
}

Status Cache::pass(Tokens tokens, size_t rows) {
  const size_t position = tokens_.size(), count = std::max<size_t>(tokens.size(), 1);
  PASS(clearing_on_failure(images.mark(*model_, stream_, position, count, marks_)));
  PASS(clearing_on_failure(
      model_->pass(stream_, tokens, position, rows, marks_, host_logits_, latest_)));
  // A token that is still on the GPU gets its place, and `choose` fills that in.
  tokens_.resize(position + count);
  for (size_t index = 0; index < tokens.size(); ++index) {
    tokens_[position + index] = images.key(position + index, tokens[index]);
  }
  furthest_ = std::max(furthest_, tokens_.size());
  has_logits_ = rows == 1;
  return ANODIZE_OK;
}

Status Cache::read_logits(std::span<const float>& logits) {
  PASS(wait(latest_));
  logits = {model_->samples_on_gpu() ? Model::logits(stream_) : host_logits_.data(),
            model_->vocabulary};
  return ANODIZE_OK;
}

Status Cache::choose(const SamplerInputs& inputs, bool runs_ahead, std::vector<Choice>& choices) {
  PASS(clearing_on_failure(model_->sample(stream_, inputs, latest_)));
  const uint64_t sampled = latest_;
  if (runs_ahead) {
    PASS(pass({}, 1));
  }
  PASS(wait(sampled));
  const Choice* first = Model::choices(stream_);
  choices.assign(first, first + inputs.keys.size() / 2);
  if (runs_ahead) {
    tokens_.back() = static_cast<int32_t>(first->token);
  }
  return ANODIZE_OK;
}

Status Cache::call(const char* method, std::initializer_list<Input> inputs, Output output) {
  if (!tokens_.empty()) {
    clear();
  }
  return clearing_on_failure(model_->call(method, stream_, inputs, output));
}

Status Cache::keep_checkpoint() {
  if (tokens_.empty() || (!checkpoints_.empty() && checkpoints_.back().length == tokens_.size())) {
    return ANODIZE_OK;
  }
  PASS(wait(latest_));
  if (checkpoints_.size() == kCheckpoints) {
    checkpoints_.erase(checkpoints_.begin());
  }
  Checkpoint& checkpoint = checkpoints_.emplace_back();
  checkpoint.length = tokens_.size();
  checkpoint.furthest = furthest_;
  checkpoint.bytes.reserve(count_bytes(furthest_, false));
  for (const Run& run : runs(furthest_, false)) {
    const uint8_t* bytes = bytes_of(run);
    checkpoint.bytes.insert(checkpoint.bytes.end(), bytes, bytes + run.length);
  }
  return ANODIZE_OK;
}

Status Cache::wait(uint64_t ticket) {
  return clearing_on_failure(status_of(static_cast<Error>(anodize_stream_wait(stream_, ticket))));
}

Status Cache::clearing_on_failure(Status status) {
  if (status != ANODIZE_OK) {
    clear();
  }
  return status;
}

void Cache::clear() {
  anodize_stream_reset(stream_);
  tokens_.clear();
  furthest_ = dropped_ = 0;
  has_logits_ = false;
  checkpoints_.clear();
}

std::vector<Cache::Run> Cache::runs(size_t furthest, bool all) const {
  std::vector<Run> found;
  for (size_t index = 0;; ++index) {
    const AnodizeState state = anodize_stream_state(stream_, index);
    if (!state.name) {
      return found;
    }
    // Where each position has a slot of its own, later tokens leave the earlier ones as they were.
    const auto [outer, slots, is_overwritten] = model_->layout_of(state);
    const size_t stride = state.length / outer;
    const size_t length = stride / slots * std::min(slots, furthest);
    for (size_t row = 0; row < outer && length > 0 && (all || is_overwritten); ++row) {
      found.push_back({index, row * stride, length});
    }
  }
}

uint8_t* Cache::bytes_of(const Run& run) {
  return static_cast<uint8_t*>(anodize_stream_state_bytes(stream_, run.state)) + run.offset;
}

size_t Cache::count_bytes(size_t furthest, bool all) const {
  size_t total = 0;
  for (const Run& run : runs(furthest, all)) {
    total += run.length;
  }
  return total;
}

void Cache::copy_in(size_t furthest, bool all, const uint8_t* source) {
  for (const Run& run : runs(furthest, all)) {
    std::memcpy(bytes_of(run), source, run.length);
    source += run.length;
  }
}

}  // namespace anodize::text
