#include "compiler/tools.h"

#include <dlfcn.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "compiler/tokens.h"
#include "system.h"

namespace anodize::simulator {
namespace {

namespace fs = std::filesystem;

constexpr rlim_t kMemoryLimit = 2ul << 30;
constexpr rlim_t kOutputLimit = 32 << 20;
constexpr size_t kMessageLimit = 8 << 10;

void limit(int resource, rlim_t value) {
  rlimit both = {value, value};
  setrlimit(resource, &both);
}

Descriptor memory_file() {
  return Descriptor(checked(memfd_create("anodize", MFD_CLOEXEC), "create a file in memory"));
}

// vfork, because posix_spawn cannot set limits and fork would copy a large process's page tables.
pid_t spawn(char* const* command, const int (&streams)[3], int cpu_seconds) {
  pid_t child = vfork();
  if (child == 0) {
    for (int stream = 0; stream < 3; ++stream) {
      dup2(streams[stream], stream);
    }
    limit(RLIMIT_CPU, cpu_seconds);
    limit(RLIMIT_AS, kMemoryLimit);
    limit(RLIMIT_FSIZE, kOutputLimit);
    limit(RLIMIT_CORE, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    char* no_environment[] = {nullptr};
    execve(command[0], command, no_environment);
    _exit(127);
  }
  return checked(child, "start the compiler");
}

}  // namespace

fs::path installation() {
  static const fs::path folder = [] {
    Dl_info library;
    dladdr(reinterpret_cast<void*>(&installation), &library);
    return fs::canonical(library.dli_fname).parent_path();
  }();
  return folder;
}

fs::path find_zig() {
  std::vector<fs::path> candidates;
  if (std::string chosen = environment("ANODIZE_SIMULATOR_ZIG"); !chosen.empty()) {
    candidates.push_back(chosen);
  } else {
    fs::path packages = installation().parent_path().parent_path();
    candidates.push_back(packages / "ziglang/zig");
    // A checkout is in no environment. It uses its own, or that of the running Python.
    fs::path program = reinterpret_cast<const char*>(getauxval(AT_EXECFN));
    for (fs::path prefix : {packages.parent_path() / ".venv", program.parent_path() / ".."}) {
      std::error_code missing;
      if (fs::exists(prefix / "pyvenv.cfg", missing)) {
        for (const fs::path& python : fs::directory_iterator(prefix / "lib", missing)) {
          candidates.push_back(python / "site-packages/ziglang/zig");
        }
      }
    }
  }
  for (const fs::path& candidate : candidates) {
    if (access(candidate.c_str(), X_OK) == 0) {
      return candidate;
    }
  }
  throw std::runtime_error("this kernel is not in the cache, and there is no compiler at " +
                           candidates[0].string() +
                           ": install ziglang, or set ANODIZE_SIMULATOR_ZIG to its `zig`");
}

std::string run_zig(Arguments arguments, std::string_view input, int cpu_seconds) {
  arguments.insert(arguments.begin(), find_zig());
  std::vector<char*> command;
  for (std::string& argument : arguments) {
    command.push_back(argument.data());
  }
  command.push_back(nullptr);

  Descriptor source = memory_file();
  Descriptor output = memory_file();
  Descriptor messages = memory_file();
  write_all(source, input);
  lseek(source, 0, SEEK_SET);
  pid_t child = spawn(command.data(), {source, output, messages}, cpu_seconds);
  int status = 0;
  checked(TEMP_FAILURE_RETRY(waitpid(child, &status, 0)), "wait for the compiler");
  if (status == 0) {
    return read_all(output);
  }
  std::string text = read_all(messages).substr(0, kMessageLimit);
  if (WIFSIGNALED(status) || text.find("error:") == text.npos) {
    throw CompileError("error: the compiler stopped; its limits are " +
                       std::to_string(cpu_seconds) + " s, 2 GB of memory and 32 MB of output\n" +
                       text);
  }
  throw CompileError(text);
}

}  // namespace anodize::simulator
