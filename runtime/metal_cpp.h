// metal-cpp, set to look up each of Metal's selectors and classes when it is first used. As it
// comes, it registers nearly two thousand while an app launches, and their names take 100 KB.
#pragma once

#include <Metal/MTLPrivate.hpp>

#define ANODIZE_LOOK_UP_ONCE(name, lookup) \
  inline auto get_##name() {               \
    static const auto found = lookup;      \
    return found;                          \
  }

#undef _MTL_PRIVATE_DEF_CLS
#undef _MTL_PRIVATE_DEF_SEL
#undef _MTL_PRIVATE_CLS
#undef _MTL_PRIVATE_SEL
#define _MTL_PRIVATE_DEF_CLS(name) ANODIZE_LOOK_UP_ONCE(name, objc_lookUpClass(#name))
#define _MTL_PRIVATE_DEF_SEL(name, text) ANODIZE_LOOK_UP_ONCE(name, sel_registerName(text))
#define _MTL_PRIVATE_CLS(name) MTL::Private::Class::get_##name()
#define _MTL_PRIVATE_SEL(name) MTL::Private::Selector::get_##name()

// MTLPrivate.hpp has declared these two already, in the other way.
namespace MTL::Private::Selector {
ANODIZE_LOOK_UP_ONCE(beginScope, sel_registerName("beginScope"))
ANODIZE_LOOK_UP_ONCE(endScope, sel_registerName("endScope"))
}  // namespace MTL::Private::Selector

#include <Metal/Metal.hpp>

// metal-cpp declares these only beside its tables.
extern "C" MTL::Device* MTLCreateSystemDefaultDevice();
extern "C" NS::Array* MTLCopyAllDevices();
