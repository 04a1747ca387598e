// The floor of a kernel that is bound by memory: it only reads.
#include <metal_stdlib>
using namespace metal;

// Reads `count` vectors. The store almost never happens, but keeps the loads alive.
[[kernel]] void read_only(const device uint4* data, device uint* sink, constant uint& count,
                          uint first [[thread_position_in_grid]],
                          uint stride [[threads_per_grid]]) {
  uint4 mixed = 0;
#pragma unroll 4
  for (uint index = first; index < count; index += stride) {
    mixed ^= data[index];
  }
  if ((mixed.x ^ mixed.y ^ mixed.z ^ mixed.w) == 0x9e3779b9u) {
    sink[0] = first;
  }
}
