// Objective-C objects, as far as metal-cpp can tell: a count of references, and methods by
// selector.
#pragma once

#include <objc/message.h>

#include <atomic>
#include <string>
#include <unordered_map>
#include <utility>

namespace anodize::simulator {

using Methods = std::unordered_map<SEL, IMP>;

class Object : public objc_object {
 public:
  Object();
  Object(const Object&) = delete;
  virtual ~Object();

  // Looked at before the methods that every object has.
  virtual const Methods& methods() const = 0;

  Object* retain();
  void release();
  // Returns false, and leaks as Apple's runtime does, if the thread has no pool.
  bool autorelease();
  long references() const { return references_; }

  std::string label;

 private:
  std::atomic<long> references_ = 1;
};

// Shares ownership of an object.
template <class T>
class Ref {
 public:
  Ref(T* object = nullptr) : object_(object ? static_cast<T*>(object->retain()) : nullptr) {}
  Ref(const Ref& other) : Ref(other.object_) {}
  ~Ref() {
    if (object_) {
      object_->release();
    }
  }
  Ref& operator=(Ref other) {
    std::swap(object_, other.object_);
    return *this;
  }
  T* operator->() const { return object_; }
  operator T*() const { return object_; }

 private:
  T* object_;
};

template <class T>
T* autoreleased(T* object) {
  object->autorelease();
  return object;
}

// Reports a broken rule on standard error, and counts it. The caller also fails, if it can.
void report_violation(const std::string& message);

// An entry of a method table. `function` is a lambda whose first parameter is the receiver.
template <class Function>
Methods::value_type method(const char* selector, Function) {
  return [&]<class Result, class Self, class... Arguments>(Result (Function::*)(Self&, Arguments...)
                                                               const) -> Methods::value_type {
    auto call = [](Self* self, SEL, Arguments... arguments) {
      return Function()(*self, arguments...);
    };
    return {sel_registerName(selector), reinterpret_cast<IMP>(+call)};
  }(&Function::operator());
}

// The same for a member function.
template <auto member>
Methods::value_type method(const char* selector) {
  return [&]<class Result, class Self, class... Arguments>(Result (Self::*)(Arguments...)) {
    return method(selector,
                  [](Self& self, Arguments... arguments) { return (self.*member)(arguments...); });
  }(member);
}

// Tables are never destroyed: an app may release its objects while it exits.
inline const Methods& method_table(std::initializer_list<Methods::value_type> methods) {
  return *new Methods(methods);
}

// Makes `name` known to objc_lookUpClass, with these class methods.
bool register_class(const char* name, std::initializer_list<Methods::value_type> methods);

template <class T>
bool register_allocatable(const char* name) {
  return register_class(name, {method("alloc", [](Object&) { return new T; })});
}

}  // namespace anodize::simulator
