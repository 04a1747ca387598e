// What a test can learn from the simulator, and make it do. All of it is for the whole process.
#pragma once

#pragma GCC visibility push(default)
extern "C" {

// A total so far: "dispatches", "command_buffers", "compilations" (kernels that were not in the
// cache), "libraries", "pipelines", "allocations" or "violations"; or the present "live_objects" or
// "live_bytes". Any other name gives -1.
long anodize_simulator_count(const char* name);

// The nth command buffer to run from now (1 is the next) stops half way, with this
// MTLCommandBufferError. 0 cancels.
void anodize_simulator_fail_command_buffer(long nth, long code);

// The nth buffer, queue, command buffer or encoder asked for from now is nil. 0 cancels.
void anodize_simulator_fail_allocation(long nth);

// While revoked, every command buffer is refused, as iOS does to an app in the background.
void anodize_simulator_revoke(bool revoked);

// Compiles nothing but the lint. Returns its message, valid until this thread's next call, or "".
const char* anodize_simulator_lint(const char* source);
}
#pragma GCC visibility pop
