#include "errors.h"

#include <anodize/anodize.h>

#include <cstdarg>
#include <cstdio>

namespace {

// Longer than ExecuTorch's log line, to hold a compiler's message.
thread_local char last_error[4096];

}  // namespace

anodize::Error anodize::fail(Error code, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(last_error, sizeof last_error, format, arguments);
  va_end(arguments);
  ET_LOG(Error, "Anodize: %s", last_error);
  return code;
}

const char* anodize_last_error() {
  return last_error;
}

void anodize_clear_error() {
  last_error[0] = '\0';
}
