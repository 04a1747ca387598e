// The simulated GPU as the host sees it: another process, which may die or hang at any time.
#pragma once

#include <future>
#include <optional>

#include "host/settings.h"
#include "protocol.h"

namespace anodize::simulator {

// MTLCommandBufferError.
enum class GpuError : long {
  Internal = 1,
  Timeout = 2,
  PageFault = 3,
  NotPermitted = 7,
  InvalidResource = 9,
};

struct GpuFailure : std::runtime_error {
  GpuFailure(GpuError code, const std::string& message, std::optional<size_t> dispatch = {})
      : std::runtime_error(message), code(code), dispatch(dispatch) {}

  GpuError code;
  std::optional<size_t> dispatch;  // the one that was running
};

class WorkerProcess {
 public:
  WorkerProcess(const Settings& settings, int heap);
  ~WorkerProcess();

  // Throws a GpuFailure, after which the worker may be gone.
  Reply call(Request& request);
  bool is_alive() const { return exit_status_.valid(); }
  const std::string& processor_name() const { return processor_name_; }

 private:
  StatusPage& status() const { return *reinterpret_cast<StatusPage*>(status_page_.data()); }
  void start(Executor executor, int heap, int socket);
  Reply await_reply(size_t dispatches);
  int stop();
  GpuFailure cause_of_death();

  int timeout_seconds_;
  Mapping status_page_;
  std::optional<Descriptor> socket_;
  pid_t process_ = 0;
  std::future<int> exit_status_;
  std::string processor_name_;
};

}  // namespace anodize::simulator
