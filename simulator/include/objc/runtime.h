// The part of the Objective-C runtime that metal-cpp names.
#pragma once

// metal-cpp knows 64-bit Arm only by Apple's macro.
#if defined(__aarch64__) && !defined(__arm64__)
#define __arm64__ 1
#endif

struct objc_object {};
using id = objc_object*;
using Class = struct objc_class*;
using SEL = const struct objc_selector*;
using Protocol = objc_object;

#define OBJC_EXPORT extern "C" __attribute__((visibility("default")))

OBJC_EXPORT SEL sel_registerName(const char* name);
OBJC_EXPORT Class objc_lookUpClass(const char* name);
OBJC_EXPORT Protocol* objc_getProtocol(const char* name);
