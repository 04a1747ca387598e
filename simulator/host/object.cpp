#include "host/object.h"

#include <cxxabi.h>

#include <cstdio>
#include <mutex>
#include <unordered_set>
#include <vector>

#include "counters.h"
#include "host/foundation.h"

namespace anodize::simulator {
namespace {

class AutoreleasePool : public Object {
 public:
  static inline thread_local AutoreleasePool* innermost = nullptr;

  AutoreleasePool() : outer_(std::exchange(innermost, this)) {}
  ~AutoreleasePool() override {
    while (innermost != this && innermost != nullptr) {
      innermost->release();
    }
    innermost = outer_;
    for (Object* object : objects) {
      object->release();
    }
  }

  const Methods& methods() const override {
    static const Methods& table = method_table({method<&Object::release>("drain")});
    return table;
  }

  std::vector<Object*> objects;

 private:
  AutoreleasePool* outer_;
};

class ClassObject : public Object {
 public:
  explicit ClassObject(Methods methods) : methods_(std::move(methods)) { --counters.live_objects; }
  const Methods& methods() const override { return methods_; }

 private:
  Methods methods_;
};

// Filled while this library loads, and only read after that.
std::unordered_map<std::string, Object*>& classes() {
  static auto& classes = *new std::unordered_map<std::string, Object*>;
  return classes;
}

const bool pool_registered = register_allocatable<AutoreleasePool>("NSAutoreleasePool");

const Methods& common_methods() {
  static const Methods& table = method_table({
      method<&Object::retain>("retain"),
      method<&Object::release>("release"),
      method("init", [](Object& self) { return &self; }),
      method("autorelease", [](Object& self) { return autoreleased(&self); }),
      method("retainCount", [](Object& self) { return self.references(); }),
      method("label", [](Object& self) { return autoreleased(new String(self.label)); }),
      method("setLabel:",
             [](Object& self, String* label) { self.label = label ? label->text : ""; }),
      method("respondsToSelector:",
             [](Object& self, SEL selector) { return self.methods().contains(selector); }),
      method("methodSignatureForSelector:", [](Object&, SEL) -> Object* { return nullptr; }),
  });
  return table;
}

// A message to nil gives 0.
long answer_for_nil() {
  return 0;
}

}  // namespace

Object::Object() {
  ++counters.live_objects;
}

Object::~Object() {
  --counters.live_objects;
}

Object* Object::retain() {
  ++references_;
  return this;
}

void Object::release() {
  if (--references_ == 0) {
    delete this;
  }
}

bool Object::autorelease() {
  if (AutoreleasePool::innermost == nullptr) {
    report_violation("an object was autoreleased with no pool in place, so it leaks");
    return false;
  }
  AutoreleasePool::innermost->objects.push_back(this);
  return true;
}

void report_violation(const std::string& message) {
  ++counters.violations;
  std::fprintf(stderr, "Metal validation: %s\n", message.c_str());
}

bool register_class(const char* name, std::initializer_list<Methods::value_type> methods) {
  return classes().emplace(name, new ClassObject(methods)).second;
}

}  // namespace anodize::simulator

using namespace anodize::simulator;

// A selector is the address of the one copy of its name.
SEL sel_registerName(const char* name) {
  static auto& mutex = *new std::mutex;
  static auto& names = *new std::unordered_set<std::string>;
  std::lock_guard lock(mutex);
  return reinterpret_cast<SEL>(names.insert(name).first->c_str());
}

Class objc_lookUpClass(const char* name) {
  auto found = classes().find(name);
  return found == classes().end() ? nullptr : reinterpret_cast<Class>(found->second);
}

Protocol* objc_getProtocol(const char*) {
  return nullptr;
}

IMP objc_msg_lookup(const void* receiver, SEL selector) {
  if (receiver == nullptr) {
    return reinterpret_cast<IMP>(&answer_for_nil);
  }
  const Object& object = *static_cast<const Object*>(receiver);
  for (const Methods* methods : {&object.methods(), &common_methods()}) {
    if (auto found = methods->find(selector); found != methods->end()) {
      return found->second;
    }
  }
  // As on a Mac: no answer can be made up for a method whose type is unknown.
  std::fprintf(stderr, "The Metal simulator has no -[%s %s]\n",
               abi::__cxa_demangle(typeid(object).name(), nullptr, nullptr, nullptr),
               reinterpret_cast<const char*>(selector));
  std::abort();
}
