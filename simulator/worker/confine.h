#pragma once

namespace anodize::simulator {

// From here on every thread can only compute, manage its memory and talk to the host. Any other
// system call, such as opening a file or a socket or starting a process, kills the worker.
void confine();

}  // namespace anodize::simulator
