// The loop of generation. In steady decoding, a call of `next` finds the pass for its token already
// on the GPU. It submits the sampler and the following pass behind that, and only then waits.
//
// A token's random numbers depend on the seed and its position alone. So a pass that verifies a
// draft makes, in each row, the very choice that plain decoding would make there, and the draft is
// right for as long as it agrees with those choices.
#include "session.h"

#include <algorithm>
#include <cmath>

#include "host_sampler.h"

namespace anodize::text {
namespace {

// Outside these, dividing by the temperature or scaling noise by it could leave a float's range.
constexpr float kColdest = 1e-20f;
constexpr float kHottest = 1e20f;

// Forgetting makes the model read all that is left again, so it frees room for more than one turn.
constexpr double kShareKept = 0.75;

// SplitMix64's output function.
uint64_t mixed(uint64_t x) {
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

Status check_request(const AnodizeRequest& request) {
  EXPECT(request.temperature >= 0 && request.temperature < INFINITY, BAD_ARGUMENT,
         "the temperature must be zero or more, not %g", request.temperature);
  EXPECT(request.top_k >= 0, BAD_ARGUMENT, "top-k must be zero or more, not %d", request.top_k);
  EXPECT(request.top_p > 0 && request.top_p <= 1, BAD_ARGUMENT,
         "top-p must be above 0 and at most 1, not %g", request.top_p);
  EXPECT(request.min_p >= 0 && request.min_p <= 1, BAD_ARGUMENT,
         "min-p must be from 0 to 1, not %g", request.min_p);
  EXPECT(std::isnormal(request.repetition_penalty) && request.repetition_penalty > 0, BAD_ARGUMENT,
         "the repetition penalty must be above 0, not %g", request.repetition_penalty);
  EXPECT((request.stop_tokens || request.stop_token_count == 0) &&
             (request.banned_tokens || request.banned_token_count == 0),
         BAD_ARGUMENT, "a list of tokens has a count and no elements");
  return ANODIZE_OK;
}

double seconds(std::chrono::duration<double> duration) {
  return duration.count();
}

}  // namespace

Status Session::admit(Tokens text) {
  const Model& model = cache.model();
  EXPECT(!text.empty(), BAD_ARGUMENT, "the prompt is empty");
  EXPECT(text.size() <= model.context, CONTEXT_FULL,
         "the prompt has %zu tokens, more than the context of %zu that the model was %s with",
         text.size(), model.context, model.context < model.max_context ? "opened" : "exported");
  for (int32_t token : text) {
    EXPECT(static_cast<size_t>(token) < model.vocabulary, BAD_ARGUMENT,
           "the token %d is outside the vocabulary of %zu", token, model.vocabulary);
  }
  return cache.images.place(model, text);
}

Status Session::start(Tokens prompt, const AnodizeRequest& request) {
  PASS(check_request(request));
  AnodizePrompt kept = {prompt.data(), prompt.size(), request.checkpoint};
  int32_t turns = 0;
  if (prompt.size() > cache.model().context) {
    PASS(forget(request, 0, kept, turns));
  }
  PASS(admit({kept.tokens, kept.count}));
  is_cancelled = false;

  Reply& reply = reply_.emplace(Reply{});
  reply.request = request;
  reply.stop_tokens.assign(request.stop_tokens, request.stop_tokens + request.stop_token_count);
  reply.unbanned.assign(cache.model().mask_words(), ~0u);
  for (int32_t token : Tokens(request.banned_tokens, request.banned_token_count)) {
    if (static_cast<size_t>(token) < cache.model().vocabulary) {
      reply.unbanned[token / 32] &= ~(1u << token % 32);
    }
  }
  statistics = {};
  take_prompt(kept, turns);
  return ANODIZE_OK;
}

// Puts `prompt` before the reply so far, in place of any earlier one.
void Session::take_prompt(const AnodizePrompt& prompt, int32_t forgotten_turns) {
  Reply& reply = *reply_;
  std::vector<int32_t> text(prompt.count + statistics.reply_tokens);
  std::copy_n(prompt.tokens, prompt.count, text.data());
  std::copy_n(reply.text.data() + statistics.prompt_tokens, statistics.reply_tokens,
              text.data() + prompt.count);
  reply.text = std::move(text);
  reply.given = reply.text.size();
  const bool has_checkpoint = 0 < prompt.checkpoint && prompt.checkpoint < prompt.count;
  reply.request.checkpoint = has_checkpoint ? prompt.checkpoint : prompt.count - 1;
  cache.drop_all_but(reply.text);
  const int32_t limit = reply.request.max_tokens;
  lookup_.start(reply.text, limit < 0 ? SIZE_MAX : limit - statistics.reply_tokens);
  statistics.prompt_tokens = static_cast<int32_t>(prompt.count);
  statistics.reused_tokens =
      static_cast<int32_t>(std::min(cache.reusable(reply.text), prompt.count));
  statistics.forgotten_turns = forgotten_turns;
}

// Raises `turns` to the fewest that leave enough room, or else to all that may go, and sets
// `prompt` to what is left. If no more may go, it changes neither.
Status Session::forget(const AnodizeRequest& request, size_t reply_tokens, AnodizePrompt& prompt,
                       int32_t& turns) const {
  if (!request.forget || turns >= request.old_turns) {
    return ANODIZE_OK;
  }
  const auto ask = [&](int32_t count) -> Status {
    prompt = {};
    request.forget(request.forget_context, count, &prompt);
    EXPECT(prompt.tokens && prompt.count > 0, BAD_ARGUMENT, "`forget` gave no prompt");
    return ANODIZE_OK;
  };
  ++turns;
  for (int32_t most = request.old_turns; turns < most;) {
    const int32_t middle = turns + (most - turns) / 2;
    PASS(ask(middle));
    if (prompt.count + reply_tokens <= kShareKept * cache.model().context) {
      most = middle;
    } else {
      turns = middle + 1;
    }
  }
  return ask(turns);
}

// For a reply that has filled the context.
Status Session::make_room() {
  AnodizePrompt kept = {};
  int32_t turns = statistics.forgotten_turns;
  PASS(forget(reply_->request, statistics.reply_tokens, kept, turns));
  if (kept.count == 0 || kept.count + statistics.reply_tokens > cache.model().context) {
    return ANODIZE_CONTEXT_FULL;
  }
  PASS(admit({kept.tokens, kept.count}));
  take_prompt(kept, turns);
  return ANODIZE_OK;
}

Status Session::next(const uint32_t* allowed, int32_t& token) {
  EXPECT(reply_, BAD_ARGUMENT, "no reply has been started");
  Reply& reply = *reply_;
  if (reply.end == ANODIZE_END_TOKEN) {
    token = reply.text[reply.given - 1];
    return reply.end;
  }
  if (statistics.reply_tokens == reply.request.max_tokens) {
    return ANODIZE_TOKEN_LIMIT;
  }
  if (reply.given > cache.model().context) {
    PASS(make_room());
  }
  EXPECT(!is_cancelled.exchange(false), CANCELLED, "the reply was cancelled");

  const bool is_first = statistics.reply_tokens == 0;
  const Clock::time_point begun = Clock::now();
  if (allowed || reply.given == reply.text.size()) {
    // Tokens that a draft left waiting were chosen without this mask.
    reply.text.resize(reply.given);
    const Status status = choose(allowed);
    statistics.prompt_seconds += is_first ? seconds(Clock::now() - begun) : 0;
    PASS(status);
    statistics.passes += !is_first;
  }
  const Clock::time_point now = Clock::now();
  reply.first_token = is_first ? now : reply.first_token;
  statistics.reply_seconds = seconds(now - reply.first_token);

  token = reply.text[reply.given++];
  reply.end = is_stop(token) ? ANODIZE_END_TOKEN : ANODIZE_OK;
  statistics.reply_tokens += reply.end == ANODIZE_OK;
  return reply.end;
}

Status Session::logits(Tokens text, float* logits) {
  PASS(admit(text));
  give_up_reply();
  EXPECT(!is_cancelled.exchange(false), CANCELLED, "the call was cancelled");
  cache.drop_all_but(text);
  PASS(cache.compute(text, {}, 0, is_cancelled));
  std::span<const float> found;
  PASS(cache.read_logits(found));
  std::ranges::copy(found, logits);
  if (!std::ranges::all_of(found, [](float logit) { return logit < INFINITY; })) {
    choices_.assign(1, {0, Choice::Outcome::NotANumber});
    return take_choices({});
  }
  return ANODIZE_OK;
}

// Adds at least one token to the reply's text.
Status Session::choose(const uint32_t* allowed) {
  std::vector<int32_t> draft;
  const bool is_on_gpu = cache.model().samples_on_gpu() && !reply_->request.adjust;
  PASS(is_on_gpu ? choose_on_gpu(allowed, draft) : choose_on_host(allowed));
  return take_choices(draft);
}

Status Session::choose_on_gpu(const uint32_t* allowed, std::vector<int32_t>& draft) {
  const Reply& reply = *reply_;
  // A draft's later rows would need masks that depend on its earlier ones.
  const bool may_draft = reply.request.lookup && !allowed;
  const size_t limit = std::min({room(), cache.model().max_rows - 1, cache.undoable()});
  Lookup::Advice advice = lookup_.advise(reply.text, may_draft ? limit : 0);
  // It is too late for a draft if the pass has been submitted already.
  if (statistics.reply_tokens > 0 && cache.reusable(reply.text) == reply.text.size() - 1) {
    draft = std::move(advice.draft);
  }
  const bool waits_for_draft = !draft.empty() || advice.expects_draft;
  // Submitting a model's first step compiles its kernels, and the first token should not wait.
  const bool could_run_ahead = room() > 0 && statistics.reply_tokens > 0;
  const bool runs_ahead = could_run_ahead && !waits_for_draft;
  PASS(cache.compute(reply.text, draft, reply.request.checkpoint, is_cancelled));
  prepare_sampler(allowed, draft);
  PASS(cache.choose(sampler_, runs_ahead, choices_));

  size_t accepted = 0;
  while (accepted < draft.size() && choices_[accepted].token == draft[accepted]) {
    ++accepted;
  }
  lookup_.record(draft.size(), accepted, could_run_ahead && waits_for_draft);
  statistics.drafted_tokens += draft.size();
  return ANODIZE_OK;
}

Status Session::choose_on_host(const uint32_t* allowed) {
  const Reply& reply = *reply_;
  PASS(cache.compute(reply.text, {}, reply.request.checkpoint, is_cancelled));
  std::span<const float> found;
  PASS(cache.read_logits(found));
  std::vector<float> logits(found.begin(), found.end());
  if (reply.request.adjust) {
    reply.request.adjust(reply.request.adjust_context, reply.text.data(), reply.text.size(),
                         logits.data());
  }
  prepare_sampler(allowed, {});
  choices_.assign(1, text::choose_on_host(logits, sampler_));
  return ANODIZE_OK;
}

// A row's choice counts if the draft was right before it.
Status Session::take_choices(Tokens draft) {
  if (choices_[0].outcome == Choice::Outcome::NotANumber) {
    // A NaN in the cache would spoil later texts, even where it is masked.
    cache.clear();
    return fail(ANODIZE_OVERFLOW,
                "the model overflowed on this text; export it with the dtype bfloat16");
  }
  EXPECT(choices_[0].outcome == Choice::Outcome::Chosen, BAD_ARGUMENT,
         "every token is banned, or is not allowed");
  for (size_t row = 0; row <= draft.size(); ++row) {
    const auto token = static_cast<int32_t>(choices_[row].token);
    if (choices_[row].outcome != Choice::Outcome::Chosen) {
      break;  // a later call will come to it again
    }
    reply_->text.push_back(token);
    statistics.accepted_tokens += row > 0;
    if (row == draft.size() || token != draft[row] || is_stop(token)) {
      break;
    }
  }
  return ANODIZE_OK;
}

void Session::prepare_sampler(const uint32_t* allowed, Tokens draft) {
  const Reply& reply = *reply_;
  const AnodizeRequest& request = reply.request;
  const size_t words = cache.model().mask_words();
  const size_t rows = 1 + draft.size();
  sampler_.masks.assign(rows * 2 * words, 0);
  sampler_.keys.clear();
  for (size_t row = 0; row < rows; ++row) {
    uint32_t* penalized = &sampler_.masks[row * 2 * words];
    for (Tokens seen : {Tokens(reply.text), draft.first(row)}) {
      for (int32_t token : request.repetition_penalty == 1 ? Tokens() : seen) {
        penalized[token / 32] |= 1u << token % 32;
      }
    }
    for (size_t word = 0; word < words; ++word) {
      penalized[words + word] = reply.unbanned[word] & (allowed ? allowed[word] : ~0u);
    }
    const uint64_t position = reply.text.size() + row;
    const uint64_t key = mixed(mixed(request.seed) + position * 0x9e3779b97f4a7c15);
    sampler_.keys.push_back(static_cast<uint32_t>(key));
    sampler_.keys.push_back(static_cast<uint32_t>(key >> 32));
  }
  const bool is_greedy = request.temperature < kColdest || request.top_k == 1;
  const bool has_top_k = static_cast<size_t>(request.top_k) < cache.model().vocabulary;
  sampler_.settings = {
      request.repetition_penalty, is_greedy ? 0 : std::min(request.temperature, kHottest),
      static_cast<float>(has_top_k ? request.top_k : 0), request.top_p, request.min_p};
}

// How many tokens the reply may have after the one that is being chosen.
size_t Session::room() const {
  const size_t in_context = cache.model().context - reply_->text.size();
  const int32_t limit = reply_->request.max_tokens;
  return limit < 0 ? in_context : std::min<size_t>(in_context, limit - statistics.reply_tokens - 1);
}

bool Session::is_stop(int32_t token) const {
  return std::ranges::count(reply_->stop_tokens, token) > 0;
}

}  // namespace anodize::text
