// All that the Anodize library exports. Models are loaded and run through ExecuTorch's own API.
#pragma once

#include <stdint.h>

#define ANODIZE_EXPORT __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

// Registers "AnodizeBackend" and the out variants, and returns an ExecuTorch error code, or 0.
// Loading the library does the same, but a linker may drop a library that nothing refers to.
// Calling it again is harmless.
ANODIZE_EXPORT uint32_t anodize_register(void);

// The name of the GPU, or NULL if there is none.
ANODIZE_EXPORT const char* anodize_device_name(void);

// What the GPU reports, or zeros if there is none.
typedef struct {
  uint64_t apple_family;  // the highest MTLGPUFamilyApple<n> that it supports, up to 9
  uint64_t threads;       // in one threadgroup; a kernel may be allowed fewer
  uint64_t threadgroup_bytes;
  uint64_t buffer_bytes;
} AnodizeLimits;
ANODIZE_EXPORT AnodizeLimits anodize_device_limits(void);

// Why the calling thread's latest load or call failed, or "" if it did not.
ANODIZE_EXPORT const char* anodize_last_error(void);
ANODIZE_EXPORT void anodize_clear_error(void);

// Running totals of the calling thread's delegate calls. Subtract two readings to time a method.
typedef struct {
  double host_seconds;    // in Anodize's own code: checks, expressions and copies
  double encode_seconds;  // handing work to Metal
  double gpu_seconds;     // by the GPU's clock
  uint64_t dispatches;
  uint64_t command_buffers;
} AnodizeTotals;
ANODIZE_EXPORT AnodizeTotals anodize_totals(void);

#ifdef __cplusplus
}
#endif
