// Symbols that metal-cpp's object file names, for features that are not simulated: blocks, constant
// strings and device observers. A program links with them, and no simulated message needs them.
#include <objc/runtime.h>

extern "C" {
#pragma GCC visibility push(default)
void* _NSConcreteStackBlock[32];
void* __CFConstantStringClassReference[12];

void _Block_object_assign(void*, const void*, int) {}
void _Block_object_dispose(const void*, int) {}
id MTLCopyAllDevicesWithObserver(id*, void*) {
  return nullptr;
}
void MTLRemoveDeviceObserver(id) {}
#pragma GCC visibility pop
}
