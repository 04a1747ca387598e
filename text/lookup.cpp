// The constants were fitted to recorded replies of SmolLM2-135M-Instruct. benchmarks/lookup.py has
// other prompts to check them on.
#include "lookup.h"

#include <algorithm>
#include <cmath>

namespace anodize::text {
namespace {

// Costs, as shares of a pass of one row.
constexpr float kRowCost = 0.1f;
constexpr float kIdleCost = 0.2f;
constexpr float kAllowance = 0.0299f;
constexpr float kMaxBalance = 8;
// The allowance of a reply's first tokens is advanced: all of it to a guess of this chance, and
// less to a weaker one, which must also leave a reserve.
constexpr size_t kAdvancedTokens = 100;
constexpr float kSureChance = 0.7f;
constexpr float kReserve = 0.3f;

constexpr size_t kLongestMatch = 16;
// A match of several tokens outlives one that differs, as after an edit, with this length.
constexpr float kMendedLength = 0.6f;
// Edits and lists go through their source in order, so matches just after the last copy count more.
constexpr size_t kNearby = 16;
constexpr float kNearbyWeight = 2;
// The votes for a token that no match foresees. They fall as the hit rate rises.
constexpr float kUnforeseenVotes = 8;
constexpr float kUnforeseenDecay = 2.6f;
constexpr float kHighestChance = 0.95f;

constexpr float kFirstRate = 0.2f;
constexpr float kWeightOfLatest = 0.08f;
// A row is drafted if it has this chance of being right, with all before it.
constexpr float kDraftedChance = 0.16f;
// The GPU waits for a draft if the second guess has this chance, or from this hit rate up.
constexpr float kAwaitedChance = 0.1f;
constexpr float kCopyingRate = 0.25f;

int32_t token_at(Tokens text, Tokens draft, size_t position) {
  // A match near the end goes on into the draft itself, so a loop is drafted whole.
  return position < text.size() ? text[position] : draft[position - text.size()];
}

}  // namespace

void Lookup::start(Tokens prompt, size_t longest) {
  lengths_.clear();
  for (size_t end = prompt.size() - std::min(prompt.size(), kLongestMatch); end < prompt.size();) {
    take_last_token(prompt.first(++end));
  }
  copied_ = 0;
  hit_rate_ = kFirstRate;
  // A debt is carried over, so that short replies do not each lose an advance.
  balance_ = std::min(balance_, 0.0f);
  advance_ = kAllowance * std::min(longest, kAdvancedTokens);
}

void Lookup::take_last_token(Tokens text) {
  lengths_.resize(text.size());
  matches_.clear();
  for (size_t next = text.size() - 1; next > 0; --next) {
    const float before = lengths_[next - 1];
    const float broken = before >= 2 ? kMendedLength : 0;
    const bool goes_on = text[next - 1] == text.back();
    lengths_[next] = goes_on ? std::min<float>(before + 1, kLongestMatch) : broken;
    if (lengths_[next] > 0) {
      matches_.push_back({next, lengths_[next]});
    }
  }
}

void Lookup::catch_up(Tokens text) {
  for (size_t seen = lengths_.size(); seen < text.size(); ++seen) {
    const bool is_hit = vote(text.first(seen), {}, matches_).token == text[seen];
    hit_rate_ += kWeightOfLatest * (is_hit - hit_rate_);
    take_last_token(text.first(seen + 1));
    float longest = 2;
    for (const Match& match : matches_) {
      if (match.length >= longest) {
        longest = match.length;
        copied_ = match.next;
      }
    }
  }
}

// Each match votes for the token that follows it, and a longer one has more votes.
Lookup::Guess Lookup::vote(Tokens text, Tokens draft, std::span<const Match> matches) {
  float total = kUnforeseenVotes * std::exp(-kUnforeseenDecay * hit_rate_), most = 0;
  Guess guess;
  for (const auto& [next, length] : matches) {
    const bool is_nearby = copied_ > 0 && next - (copied_ + draft.size()) < kNearby;
    const float counted = std::min<float>(length, kLongestMatch);
    const float votes = counted * std::sqrt(counted) * (is_nearby ? kNearbyWeight : 1);
    const int32_t token = token_at(text, draft, next);
    votes_.resize(std::max<size_t>(votes_.size(), token + 1));
    total += votes;
    if ((votes_[token] += votes) >= most) {
      most = votes_[token];
      guess.token = token;
    }
  }
  for (const Match& match : matches) {
    votes_[token_at(text, draft, match.next)] = 0;
  }
  guess.chance = kHighestChance * most / total;
  return guess;
}

// What a pass may cost beyond one row, if its first guess has this chance.
float Lookup::spendable(float chance) const {
  const float trust = std::min(chance / kSureChance, 1.0f);
  const float advance = std::max(advance_ - kAllowance, 0.0f);
  return balance_ + kAllowance + trust * advance - (1 - trust) * kReserve;
}

Lookup::Advice Lookup::advise(Tokens text, size_t limit) {
  if (limit == 0) {
    return {};
  }
  catch_up(text);
  Advice advice;
  std::vector<Match> matches = matches_;
  Guess guess = vote(text, {}, matches);
  const float rows = (spendable(guess.chance) - kIdleCost) / kRowCost;
  for (float chance = guess.chance; chance >= kDraftedChance && advice.draft.size() < limit;) {
    advice.draft.push_back(guess.token);
    std::erase_if(matches, [&](const Match& match) {
      return token_at(text, advice.draft, match.next) != guess.token;
    });
    for (Match& match : matches) {
      match = {match.next + 1, match.length + 1};
    }
    guess = vote(text, advice.draft, matches);
    chance *= guess.chance;
    advice.expects_draft |= chance >= kAwaitedChance;
  }
  advice.draft.resize(std::clamp<float>(rows, 0, advice.draft.size()));
  const bool affords_another_wait = rows * kRowCost >= kIdleCost + kRowCost;
  advice.expects_draft =
      affords_another_wait && (advice.expects_draft || hit_rate_ >= kCopyingRate);
  return advice;
}

void Lookup::record(size_t drafted, size_t accepted, bool idled) {
  const float allowance = kAllowance * (1 + accepted);
  const float gain = allowance + accepted - kRowCost * drafted - kIdleCost * idled;
  balance_ = std::min(balance_ + gain, kMaxBalance);
  advance_ -= allowance;
}

}  // namespace anodize::text
