// The simulated GPU. The host starts it with a socket and the heap, and it serves until either
// ends.
#include <sys/prctl.h>
#include <sys/resource.h>

#include <csignal>
#include <cstdio>

#include "worker/confine.h"
#include "worker/executor.h"

namespace anodize::simulator {
namespace {

template <size_t capacity>
void copy_text(char (&target)[capacity], const std::string& text) {
  std::snprintf(target, capacity, "%s", text.c_str());
}

Reply serve(Executor& executor, const Request& request) {
  Reply reply;
  for (uint64_t kernel : request.released_kernels) {
    executor.unload(kernel);
  }
  for (Storage storage : request.released_buffers) {
    executor.release(storage);
  }
  if (!request.code.empty()) {
    try {
      reply.thread_limit = executor.load(request.kernel, request.code);
    } catch (const std::exception& error) {
      reply.failed = true;
      copy_text(reply.text, error.what());
    }
  }
  for (Storage storage : request.uploads) {
    executor.upload(storage);
  }
  if (!request.dispatches.empty()) {
    reply.seconds = executor.run(request);
  }
  for (Storage storage : request.downloads) {
    executor.download(storage);
  }
  return reply;
}

[[noreturn]] void work(bool on_cpu) {
  // Never destroyed: after a GPU's fault, tearing down would only fail too.
  Executor* executor = (on_cpu ? make_cpu_executor() : make_nvidia_executor()).release();
  Reply reply;
  copy_text(reply.text, executor->name());
  if (on_cpu) {
    confine();
  }
  Request request;
  while (send_bytes(kSocketDescriptor, &reply, sizeof(reply)) &&
         receive_request(kSocketDescriptor, request)) {
    reply = serve(*executor, request);
  }
  _exit(0);
}

}  // namespace

StatusPage& status_page() {
  static Mapping page(sizeof(StatusPage), PROT_READ | PROT_WRITE, kHeapDescriptor);
  return *reinterpret_cast<StatusPage*>(page.data());
}

void die(const std::string& message) {
  static std::atomic_flag is_dying;
  while (is_dying.test_and_set()) {
    // Another thread is leaving its message, and will end the process.
  }
  copy_text(status_page().last_words, message);
  _exit(1);
}

}  // namespace anodize::simulator

int main(int count, char** arguments) {
  if (count != 2) {
    std::fprintf(stderr, "This program is started by libanodize_simulator.so.\n");
    return 2;
  }
  // If the host died before this line, the first reply fails.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // Ctrl-C is for the host to handle, and a kernel's fault is no reason for a core file.
  std::signal(SIGINT, SIG_IGN);
  rlimit none = {0, 0};
  setrlimit(RLIMIT_CORE, &none);
  try {
    anodize::simulator::work(std::string(arguments[1]) == "cpu");
  } catch (const std::exception& error) {
    anodize::simulator::die(error.what());
  }
}
