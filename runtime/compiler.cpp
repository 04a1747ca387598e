#include "compiler.h"

#include <pthread.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <list>
#include <map>
#include <mutex>
#include <thread>

namespace anodize {
namespace {

using Clock = std::chrono::steady_clock;
using Key = Function::Key;

// iOS compiles only two libraries at a time. A load and the first calls after it come close
// together, and the background should take neither place from them.
constexpr auto kQuietTime = std::chrono::seconds(1);
constexpr size_t kProbeBytes = 64 << 10;

struct Shared {
  // Never destroyed: another thread may be loading while the process exits.
  static Shared& get() {
    static auto* shared = new Shared;
    return *shared;
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::map<Key, Pipeline> pipelines;  // an empty one is being compiled
  int waiting_callers = 0;
  Clock::time_point quiet_from;
  std::list<std::weak_ptr<const std::vector<Recipe>>> backlog;
  // While the thread runs. A forked child has no such thread, and may find the mutex locked.
  std::atomic<pid_t> background_process = 0;
  bool is_exiting = false;

  std::mutex probe_mutex;
  std::map<Key, bool> verdicts;
};

Key key_of(const Recipe& recipe) {
  const Key own = recipe.kernel.key;
  if (const auto& other = recipe.replacement) {
    const Key keys[] = {own, other->kernel.key, other->probe.key};
    const XXH128_hash_t hash = XXH3_128bits_withSeed(keys, sizeof keys, 0);
    return {hash.low64, hash.high64};
  }
  return own;
}

// Returns the failure, if there is one. That is not kept, since the system's compiler may recover.
const char* compile_source(Library& library) {
  std::lock_guard lock(library.mutex);
  if (library.metal) {
    return nullptr;
  }
  auto options = NS::TransferPtr(MTL::CompileOptions::alloc()->init());
  options->setLanguageVersion(static_cast<MTL::LanguageVersion>(library.language_version));
  // Its successor, setMathMode, needs macOS 15 or iOS 18.
  options->setFastMathEnabled(library.has_fast_math);
  NS::String* text = NS::String::string(library.source.c_str(), NS::UTF8StringEncoding);
  if (!text) {
    return "its source is not UTF-8";
  }
  NS::Error* error = nullptr;
  library.metal = NS::TransferPtr(Device::get().metal->newLibrary(text, options.get(), &error));
  return library.metal ? nullptr : describe(error);
}

Compiled ask_metal(const Function& wanted) {
  AutoreleasePool pool;
  if (const char* failure = compile_source(*wanted.library)) {
    return {{}, failure};
  }
  MTL::Device* device = Device::get().metal;
  NS::Error* error = nullptr;
  NS::String* name = NS::String::string(wanted.entry.c_str(), NS::UTF8StringEncoding);
  auto function = NS::TransferPtr(wanted.library->metal->newFunction(name));
  if (!function) {
    return {{}, "its source has no function of that name"};
  }
  MTL::ComputePipelineState* state = device->newComputePipelineState(function.get(), &error);
  if (!state) {
    // Only a hint: virtual Macs report an older family than they can run.
    const bool is_old = !device->supportsFamily(MTL::GPUFamilyApple7);
    const std::string hint = is_old ? " (Anodize needs an M1, an A14 or a later GPU)" : "";
    return {{}, describe(error) + hint};
  }
  return {{state, static_cast<int64_t>(state->maxTotalThreadsPerThreadgroup())}, ""};
}

// The compiler is another process, which the system may end when memory is short.
Compiled build(const Function& function) {
  Compiled compiled = ask_metal(function);
  const bool was_cut_off =
      std::strstr(compiled.failure.c_str(), "XPC_ERROR_CONNECTION_INTERRUPTED");
  return was_cut_off ? ask_metal(function) : compiled;
}

// Null unless it compiles, and allows that many threads.
NS::SharedPtr<MTL::ComputePipelineState> build_for(const Function& function, int64_t threads) {
  const Pipeline pipeline = build(function).pipeline;
  auto state = NS::TransferPtr(pipeline.metal);
  return threads > 0 && threads <= pipeline.max_threads ? state : decltype(state)();
}

// Empty if the GPU could not be asked, as in the background on iOS.
std::optional<bool> run_probe(const Recipe::Replacement& replacement) {
  AutoreleasePool pool;
  const auto pipeline = build_for(replacement.probe, replacement.threads);
  if (!pipeline) {
    return false;
  }
  MTL::Device* device = Device::get().metal;
  const auto queue = NS::TransferPtr(device->newCommandQueue());
  const auto buffer =
      NS::TransferPtr(device->newBuffer(kProbeBytes, MTL::ResourceStorageModeShared));
  MTL::CommandBuffer* commands = queue && buffer ? queue->commandBuffer() : nullptr;
  MTL::ComputeCommandEncoder* encoder = commands ? commands->computeCommandEncoder() : nullptr;
  if (!encoder) {
    return std::nullopt;
  }
  encoder->setComputePipelineState(pipeline.get());
  encoder->setBuffer(buffer.get(), 0, 0);
  encoder->dispatchThreadgroups(MTL::Size(1, 1, 1), MTL::Size(replacement.threads, 1, 1));
  encoder->endEncoding();
  commands->commit();
  commands->waitUntilCompleted();
  if (commands->status() != MTL::CommandBufferStatusCompleted) {
    return std::nullopt;
  }
  return *static_cast<const uint32_t*>(buffer->contents()) == 1;
}

bool passes_probe(const Recipe::Replacement& replacement) {
  Shared& shared = Shared::get();
  std::lock_guard lock(shared.probe_mutex);
  const Key key = replacement.probe.key;
  if (!shared.verdicts.contains(key)) {
    const std::optional<bool> verdict = run_probe(replacement);
    if (!verdict) {
      return false;
    }
    shared.verdicts[key] = *verdict;
  }
  return shared.verdicts[key];
}

Compiled build(const Recipe& recipe) {
  if (recipe.replacement && passes_probe(*recipe.replacement)) {
    if (auto state = build_for(recipe.replacement->kernel, recipe.replacement->threads)) {
      const auto limit = static_cast<int64_t>(state->maxTotalThreadsPerThreadgroup());
      return {{state->retain(), limit}, ""};
    }
  }
  return build(recipe.kernel);
}

Compiled build_once(const Recipe& recipe) {
  Shared& shared = Shared::get();
  const Key key = key_of(recipe);
  std::unique_lock lock(shared.mutex);
  while (!shared.pipelines.emplace(key, Pipeline()).second) {
    if (shared.pipelines[key].metal) {
      return {shared.pipelines[key], ""};
    }
    shared.changed.wait(lock);
  }
  lock.unlock();
  Compiled compiled = build(recipe);
  lock.lock();
  if (compiled.pipeline.metal) {
    shared.pipelines[key] = compiled.pipeline;
  } else {
    shared.pipelines.erase(key);
  }
  shared.changed.notify_all();
  return compiled;
}

// Runs `work` on up to `count` threads, this one included. std::thread would abort the app when a
// thread cannot be had; here the others do its share.
void run_on_threads(size_t count, std::function<void()> work) {
  const auto start = [](void* function) -> void* {
    (*static_cast<std::function<void()>*>(function))();
    return nullptr;
  };
  std::vector<pthread_t> helpers;
  pthread_t helper;
  while (helpers.size() + 1 < count && pthread_create(&helper, nullptr, start, &work) == 0) {
    helpers.push_back(helper);
  }
  work();
  for (pthread_t started : helpers) {
    pthread_join(started, nullptr);
  }
}

void* work_through_backlog(void*) {
  Shared& shared = Shared::get();
  std::unique_lock lock(shared.mutex);
  for (size_t next = 0; !shared.is_exiting && !shared.backlog.empty();) {
    if (shared.waiting_callers > 0) {
      shared.changed.wait(lock);
    } else if (Clock::now() < shared.quiet_from + kQuietTime) {
      shared.changed.wait_until(lock, shared.quiet_from + kQuietTime);
    } else if (const auto list = shared.backlog.front().lock(); list && next < list->size()) {
      lock.unlock();
      build_once((*list)[next++]);
      lock.lock();
    } else {
      shared.backlog.pop_front();
      next = 0;
    }
  }
  shared.background_process = 0;
  shared.changed.notify_all();
  return nullptr;
}

// Metal may not be used once the process has begun to destroy its globals.
void stop_background() {
  Shared& shared = Shared::get();
  if (shared.background_process == getpid()) {
    std::unique_lock lock(shared.mutex);
    shared.is_exiting = true;
    shared.changed.notify_all();
    shared.changed.wait(lock, [&] { return shared.background_process == 0; });
  }
}

void count_waiting_caller(int change) {
  Shared& shared = Shared::get();
  std::lock_guard lock(shared.mutex);
  shared.waiting_callers += change;
  shared.quiet_from = Clock::now();
  shared.changed.notify_all();
}

}  // namespace

Function::Function(std::shared_ptr<Library> own, std::string name)
    : library(std::move(own)), entry(std::move(name)) {
  const uint64_t options = uint64_t{library->language_version} << 1 | library->has_fast_math;
  const uint64_t salt = XXH3_64bits_withSeed(entry.data(), entry.size(), options);
  const std::string& source = library->source;
  const XXH128_hash_t hash = XXH3_128bits_withSeed(source.data(), source.size(), salt);
  key = {hash.low64, hash.high64};
}

std::vector<Compiled> compile(std::span<const Recipe* const> recipes) {
  // One kernel of each library goes first, or all the threads would wait for the same library.
  std::vector<size_t> order;
  size_t firsts = 0;
  for (size_t job = 0; job < recipes.size(); ++job) {
    const bool is_first = std::none_of(order.begin(), order.begin() + firsts, [&](size_t other) {
      return recipes[other]->kernel.library == recipes[job]->kernel.library;
    });
    order.push_back(job);
    if (is_first) {
      std::swap(order[firsts++], order.back());
    }
  }
  std::vector<Compiled> results(recipes.size());
  std::atomic<size_t> next = 0;
  count_waiting_caller(1);
  run_on_threads(std::min<size_t>(recipes.size(), std::thread::hardware_concurrency()), [&] {
    for (size_t turn = next++; turn < recipes.size(); turn = next++) {
      const size_t job = order[turn];
      results[job] = build_once(*recipes[job]);
      if (!results[job].pipeline.metal) {
        next = recipes.size();
      }
    }
  });
  count_waiting_caller(-1);
  return results;
}

void compile_in_background(std::weak_ptr<const std::vector<Recipe>> recipes) {
  [[maybe_unused]] static const int registered = std::atexit(stop_background);
  Shared& shared = Shared::get();
  std::lock_guard lock(shared.mutex);
  shared.backlog.push_back(std::move(recipes));
  pthread_t thread;
  // Without a thread, each kernel is compiled by the first call that needs it.
  if (!shared.background_process &&
      pthread_create(&thread, nullptr, work_through_backlog, nullptr) == 0) {
    shared.background_process = getpid();
    pthread_detach(thread);
  }
}

}  // namespace anodize
