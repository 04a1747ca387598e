#include "host/foundation.h"

namespace anodize::simulator {
namespace {

// Every encoding is taken for UTF-8.
const bool string_registered = register_class(
    "NSString", {method("alloc", [](Object&) { return new String; }),
                 method("stringWithCString:encoding:", [](Object&, const char* text, size_t) {
                   return autoreleased(new String(text));
                 })});

}  // namespace

const Methods& String::methods() const {
  static const Methods& table = method_table({
      method("UTF8String", [](String& self) { return self.text.c_str(); }),
      method("cStringUsingEncoding:", [](String& self, size_t) { return self.text.c_str(); }),
      method("initWithCString:encoding:",
             [](String& self, const char* text, size_t) {
               self.text = text;
               return &self;
             }),
  });
  return table;
}

const Methods& Error::methods() const {
  static const Methods& table = method_table({
      method("code", [](Error& self) { return self.code; }),
      method("domain", [](Error& self) { return autoreleased(new String(self.domain)); }),
      method("localizedDescription",
             [](Error& self) { return autoreleased(new String(self.description)); }),
  });
  return table;
}

}  // namespace anodize::simulator
