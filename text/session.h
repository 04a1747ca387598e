// One conversation: its cache, and the reply that is under way.
#pragma once

#include <chrono>

#include "cache.h"
#include "lookup.h"

namespace anodize::text {

class Session {
 public:
  explicit Session(std::shared_ptr<Model> model) : cache(std::move(model)) {}

  // As anodize/text.h describes them.
  Status start(Tokens prompt, const AnodizeRequest& request);
  Status next(const uint32_t* allowed, int32_t& token);
  Status logits(Tokens text, float* logits);
  void give_up_reply() { reply_.reset(); }

  Cache cache;
  std::atomic<bool> is_cancelled = false;
  AnodizeStatistics statistics = {};
  std::vector<uint8_t> note;  // of the file that was last restored

 private:
  using Clock = std::chrono::steady_clock;

  struct Reply {
    AnodizeRequest request;  // its pointers to tokens are not valid
    std::vector<int32_t> stop_tokens;
    std::vector<uint32_t> unbanned;  // a mask
    std::vector<int32_t> text;       // the prompt, and all that has been chosen
    size_t given = 0;                // how much of the text the caller has
    Status end = ANODIZE_OK;
    Clock::time_point first_token;
  };

  // Checks it, and finds its images. Nothing may fail between this and taking the text.
  Status admit(Tokens text);
  Status forget(const AnodizeRequest& request, size_t reply_tokens, AnodizePrompt& prompt,
                int32_t& turns) const;
  Status make_room();
  void take_prompt(const AnodizePrompt& prompt, int32_t forgotten_turns);
  Status choose(const uint32_t* allowed);
  Status choose_on_gpu(const uint32_t* allowed, std::vector<int32_t>& draft);
  Status choose_on_host(const uint32_t* allowed);
  Status take_choices(Tokens draft);
  void prepare_sampler(const uint32_t* allowed, Tokens draft);
  size_t room() const;
  bool is_stop(int32_t token) const;

  std::optional<Reply> reply_;
  Lookup lookup_;
  SamplerInputs sampler_;
  std::vector<Choice> choices_;
};

}  // namespace anodize::text
