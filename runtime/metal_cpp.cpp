// The tables of Foundation's selectors and classes, which one file of a program must hold.

// Given an SDK of version 26 or later, metal-cpp links against constants that an SDK may lack, as
// the iOS Simulator's does. Given an older one, it looks them up when it is loaded.
#if defined(__APPLE__)
#include <Availability.h>
#undef __MAC_26_0
#undef __IPHONE_26_0
#undef __TVOS_26_0
#endif

#define NS_PRIVATE_IMPLEMENTATION
#include <Foundation/Foundation.hpp>
