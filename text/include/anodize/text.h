// Generation over token ids, for a language model that `anodize export` wrote. docs/engine.md is
// the manual. Tokenizers, chat templates, stop strings and messages belong to the caller.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define ANODIZE_TEXT_EXPORT __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

// A plain integer, which Swift and ctypes import alike.
typedef int32_t AnodizeStatus;
enum {
  ANODIZE_OK = 0,
  // How a reply ends.
  ANODIZE_END_TOKEN = 1,
  ANODIZE_TOKEN_LIMIT = 2,
  ANODIZE_CONTEXT_FULL = 3,  // also for a prompt that is longer than the context
  // Failures. None loses the session: if `next` is called again, its reply goes on where it was.
  ANODIZE_CANCELLED = 4,
  ANODIZE_BAD_ARGUMENT = 5,
  ANODIZE_BAD_FILE = 6,  // missing, unwritable, damaged, or from another model
  ANODIZE_GPU_FAILED = 7,
  ANODIZE_OVERFLOW = 8,         // the logits hold NaN or +infinity
  ANODIZE_GPU_UNAVAILABLE = 9,  // as when an iOS app is in the background
  ANODIZE_OUT_OF_MEMORY = 10,
};

// The cause of the calling thread's latest failure.
ANODIZE_TEXT_EXPORT const char* anodize_text_error(void);

// A file, its compiled kernels and one copy of its weights. Any thread may use it.
typedef struct AnodizeModel AnodizeModel;

// If `ptd` is NULL, weights that the .pte lacks are taken from the .ptd of the same name.
// `context` is the most tokens in a session, which sets the size of its cache. It can be up to what
// the file was exported with, and 0 stands for that.
ANODIZE_TEXT_EXPORT AnodizeStatus anodize_model_open(const char* pte, const char* ptd,
                                                     int32_t context, AnodizeModel** model);
// Its sessions keep what they need, so they may outlive this call.
ANODIZE_TEXT_EXPORT void anodize_model_close(AnodizeModel* model);

typedef struct {
  int32_t context;     // the most tokens in a session
  int32_t chunk;       // the most tokens in one pass
  int32_t vocabulary;  // the number of logits
  int32_t end_token_count;
  const int32_t* end_tokens;
  bool samples_on_gpu;  // false for a file with no sampler, which also has no prompt lookup
  int32_t max_context;  // the largest context that the file can be opened with
} AnodizeModelInfo;
ANODIZE_TEXT_EXPORT AnodizeModelInfo anodize_model_info(const AnodizeModel* model);

// What a constant method returns as a uint8 tensor, or ANODIZE_BAD_ARGUMENT if the file has no such
// method. The bytes last until the model is closed.
ANODIZE_TEXT_EXPORT AnodizeStatus anodize_model_bytes(AnodizeModel* model, const char* method,
                                                      const uint8_t** data, size_t* size);

// One conversation's cache. Any thread may use it, but only one at a time, except to cancel.
typedef struct AnodizeSession AnodizeSession;

ANODIZE_TEXT_EXPORT AnodizeStatus anodize_session_open(AnodizeModel* model,
                                                       AnodizeSession** session);
ANODIZE_TEXT_EXPORT void anodize_session_close(AnodizeSession* session);

// A prompt that `forget` gives. Its tokens must last until its next call, or the reply's end.
typedef struct {
  const int32_t* tokens;
  size_t count;
  size_t checkpoint;  // as in a request
} AnodizePrompt;

// As in transformers, the order is: penalty, banned and allowed tokens, temperature, top-k, top-p,
// min-p.
typedef struct {
  float temperature;         // 0 takes the likeliest token
  int32_t top_k;             // 0 for no limit
  float top_p;               // 1 for no limit
  float min_p;               // 0 for no limit
  float repetition_penalty;  // on the tokens of the prompt and of the reply so far; 1 for none
  uint64_t seed;             // with a token's position, it decides the random numbers
  int32_t max_tokens;        // negative for no limit
  bool lookup;               // drafts from the text so far, and verifies each draft in one pass
  const int32_t* stop_tokens;
  size_t stop_token_count;
  const int32_t* banned_tokens;
  size_t banned_token_count;
  // How much of the prompt the next one is likely to repeat: up to the end of the last message.
  // Layers that cannot go back keep a checkpoint there. 0 stands for all but the last token.
  size_t checkpoint;
  // NULL, or a function that may change the logits before each choice, given the prompt and the
  // reply so far. The logits then come to the host, and the GPU waits for it at each token.
  void (*adjust)(void* context, const int32_t* tokens, size_t count, float* logits);
  void* adjust_context;
  // With NULL, a full context refuses a prompt and ends a reply. Otherwise the engine drops the
  // oldest turns and goes on. The function gives the prompt with its system prompt, but without its
  // first `turns` turns, from 1 to `old_turns`. To fail the call, it leaves `prompt` empty.
  void (*forget)(void* context, int32_t turns, AnodizePrompt* prompt);
  void* forget_context;
  int32_t old_turns;  // those before the latest
} AnodizeRequest;

// Greedy, with the model's end tokens, prompt lookup and no limit.
ANODIZE_TEXT_EXPORT AnodizeRequest anodize_default_request(const AnodizeModel* model);

// Starts a reply to `prompt`, which is the whole text so far, and gives up any earlier reply. What
// the prompt shares with the cached text is not computed again. This call copies its arguments and
// computes nothing.
ANODIZE_TEXT_EXPORT AnodizeStatus anodize_session_start(AnodizeSession* session,
                                                        const int32_t* prompt, size_t count,
                                                        const AnodizeRequest* request);

// Sets `token` to the reply's next token. With ANODIZE_END_TOKEN it is the one that ended the
// reply.
//
// `allowed` is NULL, or (vocabulary + 31) / 32 words that limit this one choice: token t may be
// chosen if bit t % 32 of word t / 32 is set.
ANODIZE_TEXT_EXPORT AnodizeStatus anodize_session_next(AnodizeSession* session,
                                                       const uint32_t* allowed, int32_t* token);

// Writes the `vocabulary` logits of the token that follows `tokens`, and gives up any reply.
ANODIZE_TEXT_EXPORT AnodizeStatus anodize_session_logits(AnodizeSession* session,
                                                         const int32_t* tokens, size_t count,
                                                         float* logits);

// From any thread. The running call of `next` or `logits` returns ANODIZE_CANCELLED at the end of a
// pass, or else the following call does. `start` forgets a cancellation that no call has reported.
ANODIZE_TEXT_EXPORT void anodize_session_cancel(AnodizeSession* session);

// About the latest reply.
typedef struct {
  int32_t prompt_tokens;
  int32_t reused_tokens;  // of those, the ones that were in the cache
  int32_t reply_tokens;   // not counting a stop token
  int32_t passes;         // of the model after the prompt, that tokens were chosen from
  double prompt_seconds;  // up to the first token
  double reply_seconds;   // by the wall clock, from the first token to the latest
  int32_t drafted_tokens;
  int32_t accepted_tokens;
  int32_t forgotten_turns;  // that the prompt has lost, and the next one should leave out
} AnodizeStatistics;
ANODIZE_TEXT_EXPORT AnodizeStatistics anodize_session_statistics(const AnodizeSession* session);

// Replaces `path`, once the new file is complete, with the cached text, its cache, and `note`: any
// bytes that the caller needs beside them, such as the messages. The file holds
// nothing of a text that a later prompt has replaced.
ANODIZE_TEXT_EXPORT AnodizeStatus anodize_session_save(AnodizeSession* session, const char* path,
                                                       const uint8_t* note, size_t size);

// Takes the place of what the session held, and gives up any reply. A file that is refused changes
// nothing. `*note` lasts until the session is restored again or closed.
ANODIZE_TEXT_EXPORT AnodizeStatus anodize_session_restore(AnodizeSession* session, const char* path,
                                                          const uint8_t** note, size_t* size);

#ifdef __cplusplus
}
#endif
