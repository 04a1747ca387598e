#include "worker/confine.h"

#include <seccomp.h>

#include "protocol.h"

namespace anodize::simulator {
namespace {

void check_seccomp(int result) {
  if (result < 0) {
    throw std::system_error(-result, std::generic_category(), "cannot confine the worker");
  }
}

}  // namespace

void confine() {
  for (int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    close(stream);
  }
  scmp_filter_ctx filter = seccomp_init(SCMP_ACT_KILL_PROCESS);
  check_seccomp(seccomp_attr_set(filter, SCMP_FLTATR_CTL_TSYNC, 1));
  for (int call :
       {SCMP_SYS(mmap), SCMP_SYS(munmap), SCMP_SYS(mremap), SCMP_SYS(mprotect), SCMP_SYS(brk),
        SCMP_SYS(futex), SCMP_SYS(sched_yield), SCMP_SYS(clock_gettime), SCMP_SYS(clock_nanosleep),
        SCMP_SYS(restart_syscall), SCMP_SYS(exit_group), SCMP_SYS(sendto), SCMP_SYS(recvfrom)}) {
    check_seccomp(seccomp_rule_add(filter, SCMP_ACT_ALLOW, call, 0));
  }
  check_seccomp(seccomp_load(filter));
  seccomp_release(filter);
}

}  // namespace anodize::simulator
