#include "host/worker_process.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>

#include <cstring>
#include <thread>

namespace anodize::simulator {
namespace {

constexpr int kPollMilliseconds = 100;

template <size_t capacity>
std::string untrusted_text(const char (&text)[capacity]) {
  return std::string(text, strnlen(text, capacity));
}

pid_t spawn_worker(Executor executor, int heap, int socket) {
  std::string program = installation() / "anodize_gpu_worker";
  std::string mode = executor == Executor::Cpu ? "cpu" : "nvidia";
  char* command[] = {program.data(), mode.data(), nullptr};
  char* nothing[] = {nullptr};

  // Copies out of the way, so that placing one descriptor cannot overwrite the other.
  Descriptor high_heap(fcntl(heap, F_DUPFD_CLOEXEC, kHeapDescriptor + 1));
  Descriptor high_socket(fcntl(socket, F_DUPFD_CLOEXEC, kHeapDescriptor + 1));
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, high_socket, kSocketDescriptor);
  posix_spawn_file_actions_adddup2(&actions, high_heap, kHeapDescriptor);
  posix_spawn_file_actions_addclosefrom_np(&actions, kHeapDescriptor + 1);
  pid_t process = 0;
  // NVIDIA's driver reads the environment. A kernel on the CPU must not.
  int error = posix_spawn(&process, program.c_str(), &actions, nullptr, command,
                          executor == Executor::Cpu ? nothing : environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) {
    throw std::system_error(error, std::generic_category(), "cannot start " + program);
  }
  return process;
}

}  // namespace

WorkerProcess::WorkerProcess(const Settings& settings, int heap)
    : timeout_seconds_(settings.timeout_seconds),
      status_page_(sizeof(StatusPage), PROT_READ | PROT_WRITE, heap) {
  status().last_words[0] = '\0';
  int sockets[2];
  checked(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets), "create a socket");
  socket_.emplace(sockets[0]);
  timeval patience = {.tv_sec = timeout_seconds_};  // with a worker that has stopped reading
  checked(setsockopt(*socket_, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience)),
          "set a socket's timeout");
  start(settings.executor, heap, Descriptor(sockets[1]));
  processor_name_ = untrusted_text(await_reply(0).text);
}

WorkerProcess::~WorkerProcess() {
  if (is_alive()) {
    stop();
  }
}

// Linux kills the worker when the *thread* that started it ends. So it gets a thread of its own,
// which lasts as long as the worker or this process does.
void WorkerProcess::start(Executor executor, int heap, int socket) {
  std::packaged_task<pid_t()> spawn([=] { return spawn_worker(executor, heap, socket); });
  std::shared_future<pid_t> process = spawn.get_future();
  std::packaged_task<int()> supervise([spawn = std::move(spawn), process]() mutable {
    spawn();
    siginfo_t exit{};
    // Not reaped yet, so that its id is not given to another process while `stop` may signal it.
    TEMP_FAILURE_RETRY(waitid(P_PID, process.get(), &exit, WEXITED | WNOWAIT));
    return exit.si_code == CLD_EXITED ? 0 : exit.si_status;
  });
  exit_status_ = supervise.get_future();
  std::thread(std::move(supervise)).detach();
  process_ = process.get();
}

// Returns the signal that ended the worker, or 0.
int WorkerProcess::stop() {
  kill(process_, SIGKILL);
  int signal = exit_status_.get();
  waitpid(process_, nullptr, 0);
  return signal;
}

Reply WorkerProcess::call(Request& request) {
  status().running_dispatch = 0;
  if (!send_request(*socket_, request)) {
    throw cause_of_death();
  }
  return await_reply(request.dispatches.size());
}

// The watchdog allows each dispatch its own time, since a CPU may need minutes for a whole prompt.
Reply WorkerProcess::await_reply(size_t dispatches) {
  uint32_t running = 0;
  long waited_milliseconds = 0;
  for (pollfd reply = {*socket_, POLLIN, 0};
       TEMP_FAILURE_RETRY(poll(&reply, 1, kPollMilliseconds)) <= 0;) {
    waited_milliseconds += kPollMilliseconds;
    if (uint32_t now = status().running_dispatch; now > running && now < dispatches) {
      running = now;
      waited_milliseconds = 0;
    } else if (waited_milliseconds >= timeout_seconds_ * 1000L) {
      stop();
      throw GpuFailure(GpuError::Timeout,
                       "it ran for " + std::to_string(timeout_seconds_) +
                           " s, the limit set by ANODIZE_SIMULATOR_TIMEOUT",
                       status().running_dispatch);
    }
  }
  Reply reply;
  if (recv(*socket_, &reply, sizeof(reply), MSG_DONTWAIT) != sizeof(reply)) {
    throw cause_of_death();
  }
  if (reply.failed) {
    throw GpuFailure(GpuError::Internal, untrusted_text(reply.text));
  }
  return reply;
}

GpuFailure WorkerProcess::cause_of_death() {
  int signal = stop();
  size_t running = status().running_dispatch;
  if (std::string words = untrusted_text(status().last_words); !words.empty()) {
    return {GpuError::Internal, words, running};
  }
  switch (signal) {
    case SIGSEGV:
    case SIGBUS:
      return {GpuError::PageFault, "it touched memory outside its buffers and variables", running};
    case SIGSYS:
      return {GpuError::Internal, "it made a system call, which a kernel may not", running};
    case SIGILL:
    case SIGTRAP:
      return {GpuError::Internal, "it did something whose behaviour is undefined", running};
    case SIGFPE:
      return {GpuError::Internal, "it divided an integer by zero", running};
    default:
      return {GpuError::Internal, "the worker ended with signal " + std::to_string(signal),
              running};
  }
}

}  // namespace anodize::simulator
