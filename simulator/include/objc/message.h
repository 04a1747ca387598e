// metal-cpp sends every message as `cast(&objc_msgSend)(pObj, selector, arguments...)`. Apple's
// objc_msgSend is assembly that finds the method and jumps to it. Here the name stands for the
// method itself, found from the sender's two variables, so no assembly is needed.
#pragma once

#include <objc/runtime.h>

using IMP = void (*)();

OBJC_EXPORT IMP objc_msg_lookup(const void* receiver, SEL selector);

#define objc_msgSend (*objc_msg_lookup(pObj, selector))
#define objc_msgSend_fpret objc_msgSend
#define objc_msgSend_stret objc_msgSend
