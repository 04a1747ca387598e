// Prompt lookup: where the text's last tokens have occurred before, what followed them there is a
// draft of what follows now.
#pragma once

#include "model.h"

namespace anodize::text {

class Lookup {
 public:
  struct Advice {
    std::vector<int32_t> draft;  // empty if none is likely to pay
    // Whether a draft after the next token is likely enough that no pass should run ahead of it.
    bool expects_draft = false;
  };

  // Until the next start, every text must go on from the one before. The reply has at most
  // `longest` tokens.
  void start(Tokens prompt, size_t longest);
  // The draft has up to `limit` tokens.
  Advice advise(Tokens text, size_t limit);

  // After each pass: it verified `drafted` tokens, of which `accepted` were right. `idled` says
  // that the GPU was left to wait for the host, for the sake of a draft.
  void record(size_t drafted, size_t accepted, bool idled);

 private:
  // The text's end also occurs, `length` tokens of it, just before the position `next`.
  struct Match {
    size_t next;
    float length;
  };
  struct Guess {
    int32_t token = -1;
    float chance = 0;
  };
  void take_last_token(Tokens text);
  void catch_up(Tokens text);
  Guess vote(Tokens text, Tokens draft, std::span<const Match> matches);
  float spendable(float chance) const;

  std::vector<float> lengths_;  // of the match before each position of the text seen so far
  std::vector<Match> matches_;  // those that are not zero
  std::vector<float> votes_;    // by token, and all zero between votes
  size_t copied_ = 0;           // where the reply has been copying from, if it has
  // How often, of late, the vote has foretold the next token. That is known without any draft.
  float hit_rate_ = 0;

  // Drafts are paid for from this balance, in passes of one row. It grows by what they save, and by
  // an allowance for each token, which therefore bounds what failing drafts can cost.
  float balance_ = 0;
  float advance_ = 0;  // the allowance of tokens still to come, which a likely draft may spend now
};

}  // namespace anodize::text
