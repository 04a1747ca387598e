// Every failure is an ExecuTorch Error, with a message that names the cause.
#pragma once

#include <executorch/runtime/core/error.h>
#include <executorch/runtime/core/result.h>

#include <cinttypes>

namespace anodize {

using executorch::runtime::Error;
using executorch::runtime::Result;

// Logs the message, keeps it for anodize_last_error, and returns `code`.
[[nodiscard, gnu::cold, gnu::format(printf, 2, 3)]] Error fail(Error code, const char* format, ...);

}  // namespace anodize

// Returns Error::code from the calling function, with a printf message, unless `condition` holds.
#define REQUIRE(condition, code, ...)                              \
  do {                                                             \
    if (!(condition)) {                                            \
      return ::anodize::fail(::anodize::Error::code, __VA_ARGS__); \
    }                                                              \
  } while (false)

// Passes on an Error. ET_UNWRAP does the same for a Result.
#define TRY(call) ET_CHECK_OK_OR_RETURN_ERROR((call))
