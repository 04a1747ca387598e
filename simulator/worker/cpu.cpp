// The CPU executor: a command buffer becomes one list of tasks, which all cores take from in order.
#include <malloc.h>
#include <sched.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <map>
#include <thread>

#if defined(__x86_64__)
#include <pmmintrin.h>
#endif

#include "worker/bounds.h"
#include "worker/executor.h"
#include "worker/threadgroup.h"

namespace anodize::simulator {
namespace {

constexpr int kMaxCores = 16;  // each may map two regions for each of 1024 fibers
constexpr uint64_t kTasksPerCore = 8;
constexpr size_t kGuardBytes = 1 << 20;

// Some threadgroups of one dispatch.
struct Task {
  const Image* kernel;
  AnodizeThreadgroup threadgroup;
  std::span<const Bounds> bounds;
  uint64_t first;
  uint64_t end;
  uint32_t dispatch;
  size_t earlier_tasks;  // all of which must be done first
};

struct Job {
  std::vector<void*> addresses;
  std::vector<Bounds> bounds;  // empty ones for the arguments whose lengths are not known
  std::vector<Task> tasks;
  alignas(64) std::atomic<size_t> taken = 0;
  std::atomic<size_t> done = 0;
};

// Apple's GPUs flush fp32 subnormals to zero.
void flush_subnormals() {
#if defined(__x86_64__)
  _mm_setcsr(_mm_getcsr() | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
#else
  __builtin_arm_wsr64("fpcr", __builtin_arm_rsr64("fpcr") | 1 << 24);
#endif
}

void run_task(const Task& task) {
  status_page().running_dispatch.store(task.dispatch, std::memory_order_relaxed);
  set_bounds(task.bounds);
  AnodizeThreadgroup at = task.threadgroup;
  for (uint64_t index = task.first; index < task.end; ++index) {
    at.position[0] = index % at.threadgroups[0];
    at.position[1] = index / at.threadgroups[0] % at.threadgroups[1];
    at.position[2] = index / at.threadgroups[0] / at.threadgroups[1];
    run_threadgroup(*task.kernel, at, index + task.dispatch + 1);
  }
}

// The wait between dispatches is usually microseconds, too short to sleep through.
void wait_briefly(unsigned attempts) {
  if (attempts < 1000) {
    std::this_thread::yield();
  } else {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

// A task is taken only once it can start, so a core that is descheduled while idle delays nobody.
void work_on(Job& job) {
  for (unsigned attempts = 0; job.done < job.tasks.size();) {
    size_t next = job.taken;
    if (next == job.tasks.size() || job.done < job.tasks[next].earlier_tasks) {
      wait_briefly(attempts++);
    } else if (job.taken.compare_exchange_weak(next, next + 1)) {
      run_task(job.tasks[next]);
      ++job.done;
      attempts = 0;
    }
  }
}

// A buffer between two regions that fault.
class GuardedBuffer {
 public:
  explicit GuardedBuffer(Storage storage)
      : region_(storage.mapped_length() + 2 * kGuardBytes, PROT_NONE),
        bytes(region_.data() + kGuardBytes + storage.lead()) {
    checked(mmap(region_.data() + kGuardBytes, storage.mapped_length(), PROT_READ | PROT_WRITE,
                 MAP_SHARED | MAP_FIXED, kHeapDescriptor, storage.position),
            "map a buffer");
  }

  std::span<const char> with_guards() const { return {region_.data(), region_.size()}; }

 private:
  Mapping region_;

 public:
  char* const bytes;
};

class CpuExecutor : public Executor {
 public:
  CpuExecutor() {
    mallopt(M_ARENA_MAX, 1);  // further arenas read files, which the worker soon cannot
    cpu_set_t allowed;
    checked(sched_getaffinity(0, sizeof(allowed), &allowed), "count the cores");
    cores_ = std::min(CPU_COUNT(&allowed), kMaxCores);
    flush_subnormals();  // threads and fibers inherit it
    std::unique_lock lock(mutex_);
    for (int core = 1; core < cores_; ++core) {
      std::thread([this] { help(); }).detach();
    }
    // A thread makes system calls as it starts, so all must be past that before the filter is on.
    changed_.wait(lock, [&] { return helpers_ == cores_ - 1; });
  }

  std::string name() override { return "CPU"; }

  uint32_t load(uint64_t kernel, std::span<const char> code) override {
    kernels_.try_emplace(kernel, code);
    return UINT32_MAX;
  }

  void unload(uint64_t kernel) override { kernels_.erase(kernel); }
  void release(Storage storage) override { buffers_.erase(storage.position); }

  double run(const Request& request) override {
    auto start = std::chrono::steady_clock::now();
    std::shared_ptr<Job> job = plan(request);
    if (job->tasks.size() > request.dispatches.size()) {
      std::lock_guard lock(mutex_);
      job_ = job;
      changed_.notify_all();
    }
    work_on(*job);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

 private:
  std::shared_ptr<Job> plan(const Request& request) {
    auto job = std::make_shared<Job>();
    std::ranges::copy(request.bytes, inline_bytes(request.bytes.size()));
    for (const Dispatch& dispatch : request.dispatches) {
      for (size_t slot = 0; slot < dispatch.binding_count; ++slot) {
        bind(request, request.bindings[dispatch.first_binding + slot], slot, *job);
      }
    }
    for (uint32_t index = 0; index < request.dispatches.size(); ++index) {
      const Dispatch& dispatch = request.dispatches[index];
      Task task{.kernel = &kernels_.at(dispatch.kernel),
                .threadgroup = {.buffers = job->addresses.data() + dispatch.first_binding},
                .bounds = {job->bounds.data() + dispatch.first_binding, dispatch.binding_count},
                .dispatch = index,
                .earlier_tasks = job->tasks.size()};
      std::ranges::copy(dispatch.threadgroups, task.threadgroup.threadgroups);
      std::ranges::copy(dispatch.threads, task.threadgroup.threads);
      auto [width, height, depth] = dispatch.threadgroups;
      uint64_t threadgroups = uint64_t(width) * height * depth;
      uint64_t parts = std::min(threadgroups, cores_ * kTasksPerCore);
      for (uint64_t part = 0; part < parts; ++part) {
        task.first = threadgroups * part / parts;
        task.end = threadgroups * (part + 1) / parts;
        job->tasks.push_back(task);
      }
    }
    return job;
  }

  void bind(const Request& request, const Binding& binding, size_t slot, Job& job) {
    const auto& [storage, offset, length] = binding;
    Bounds& bounds = job.bounds.emplace_back();
    if (storage.length == 0) {
      job.addresses.push_back(inline_bytes(request.bytes.size()) + offset);
      return;
    }
    bool is_bounded = length != UINT64_MAX;
    const GuardedBuffer& buffer =
        buffers_[storage.position].try_emplace(is_bounded ? slot : 0, storage).first->second;
    job.addresses.push_back(buffer.bytes + offset);
    if (is_bounded) {
      bounds = {slot, buffer.with_guards(), {buffer.bytes + offset, length}};
    }
  }

  // Room for what setBytes gave, aligned for any type.
  char* inline_bytes(size_t length) {
    inline_blocks_.resize(length / sizeof(Block) + 1);
    return inline_blocks_[0].bytes;
  }

  // Between command buffers a helper sleeps.
  void help() {
    std::unique_lock lock(mutex_);
    ++helpers_;
    changed_.notify_all();
    for (std::shared_ptr<Job> job;;) {
      changed_.wait(lock, [&] { return job_ != job; });
      job = job_;
      lock.unlock();
      try {
        work_on(*job);
      } catch (const std::exception& error) {
        die(error.what());
      }
      lock.lock();
    }
  }

  struct alignas(64) Block {
    char bytes[64];
  };

  int cores_;
  std::map<uint64_t, Image> kernels_;
  std::map<uint64_t, std::map<size_t, GuardedBuffer>> buffers_;  // by position, then by slot
  std::vector<Block> inline_blocks_;

  std::mutex mutex_;
  std::condition_variable changed_;
  int helpers_ = 0;
  std::shared_ptr<Job> job_;
};

}  // namespace

std::unique_ptr<Executor> make_cpu_executor() {
  return std::make_unique<CpuExecutor>();
}

}  // namespace anodize::simulator
