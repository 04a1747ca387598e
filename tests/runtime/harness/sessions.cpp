// Usage: sessions MODEL.pte FOLDER
//
// Uses the generation engine from many threads, for a sanitizer to watch. The model must have a
// context of at least 64 tokens.
#include <anodize/text.h>
#include <anodize_simulator.h>
#include <executorch/runtime/platform/assert.h>

#include <numeric>
#include <string>
#include <thread>
#include <vector>

namespace {

using Tokens = std::vector<int32_t>;

constexpr int kThreads = 3;
constexpr long kInternalError = 1;

#define MUST(call) ET_CHECK_MSG((call) == ANODIZE_OK, "%s", anodize_text_error())

class Talk {
 public:
  explicit Talk(AnodizeModel* model) : model_(model), request_(anodize_default_request(model)) {
    MUST(anodize_session_open(model, &session));
    // With three tokens left, the text repeats itself and is drafted.
    banned_.resize(anodize_model_info(model).vocabulary - 3);
    std::iota(banned_.begin(), banned_.end(), 3);
    request_.banned_tokens = banned_.data();
    request_.banned_token_count = banned_.size();
    request_.stop_token_count = 0;
    request_.temperature = 0.5;
    request_.max_tokens = 12;
  }
  ~Talk() { anodize_session_close(session); }

  // `text` and its reply. It asks again after a cancellation or a fault.
  Tokens continued(Tokens text) {
    MUST(anodize_session_start(session, text.data(), text.size(), &request_));
    int32_t token;
    AnodizeStatus status;
    while ((status = anodize_session_next(session, nullptr, &token)) != ANODIZE_TOKEN_LIMIT) {
      if (status == ANODIZE_OK) {
        text.push_back(token);
      } else if (status != ANODIZE_CANCELLED && status != ANODIZE_GPU_FAILED) {
        MUST(status);
      }
    }
    return text;
  }

  // The second rewrites the first reply, and the third goes on from a file.
  Tokens three_turns(const std::string& path) {
    Tokens text(20);
    std::iota(text.begin(), text.end(), 5);
    text = continued(text);
    text.erase(text.begin() + 21, text.begin() + 25);
    text = continued(text);
    const uint8_t* note;
    size_t size;
    MUST(anodize_session_save(session, path.c_str(), nullptr, 0));
    MUST(anodize_session_restore(session, path.c_str(), &note, &size));
    return continued(text);
  }

  // A prompt of eight turns is too long, and so is the reply for what is first left of it.
  int32_t turns_forgotten() {
    const Tokens turns(8 * (anodize_model_info(model_).context / 7), 5);
    request_.max_tokens = anodize_model_info(model_).context / 2;
    request_.old_turns = 7;
    request_.forget_context = const_cast<Tokens*>(&turns);
    request_.forget = [](void* context, int32_t count, AnodizePrompt* prompt) {
      const Tokens& all = *static_cast<Tokens*>(context);
      *prompt = {&all[all.size() / 8 * count], all.size() / 8 * (8 - count), 0};
    };
    continued(turns);
    return anodize_session_statistics(session).forgotten_turns;
  }

  AnodizeSession* session;

 private:
  AnodizeModel* model_;
  Tokens banned_;
  AnodizeRequest request_;
};

}  // namespace

int main(int, char** argv) {
  const std::string folder = argv[2];
  AnodizeModel* model;
  MUST(anodize_model_open(argv[1], nullptr, 0, &model));
  Talk survivor(model);
  const Tokens expected = Talk(model).three_turns(folder + "/alone");
  ET_CHECK(Talk(model).turns_forgotten() == 5);
  {
    std::vector<std::jthread> threads;
    for (int thread = 0; thread < kThreads; ++thread) {
      threads.emplace_back([&, thread] {
        for (int round = 1; round <= 4; ++round) {
          Talk talk(model);
          const std::jthread canceller([&](std::stop_token stop) {
            while (!stop.stop_requested()) {
              anodize_session_cancel(talk.session);
              std::this_thread::sleep_for(std::chrono::milliseconds(3));
            }
          });
          anodize_simulator_fail_command_buffer(7 * round, kInternalError);
          const uint8_t* bytes;
          size_t size;
          MUST(anodize_model_bytes(model, "get_tokenizer", &bytes, &size));
          ET_CHECK(talk.three_turns(folder + "/" + std::to_string(thread)) == expected);
        }
      });
    }
  }
  anodize_model_close(model);
  ET_CHECK(survivor.three_turns(folder + "/alone") == expected);
  ET_CHECK(anodize_simulator_count("violations") == 0);
}
