// NSString and NSError.
#pragma once

#include "host/object.h"

namespace anodize::simulator {

struct String : Object {
  explicit String(std::string text = "") : text(std::move(text)) {}
  const Methods& methods() const override;

  std::string text;
};

struct Error : Object {
  Error(std::string domain, long code, std::string description)
      : domain(std::move(domain)), code(code), description(std::move(description)) {}
  const Methods& methods() const override;

  std::string domain;
  long code;
  std::string description;
};

}  // namespace anodize::simulator
