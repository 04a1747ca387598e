// One call of a method: its inputs read from files, its timing, and its outputs written to files.
#pragma once

#include <filesystem>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "model.h"

namespace anodize::runner {

template <typename Number>
Number parse(const std::string& text) {
  std::istringstream stream(text);
  Number number;
  if (!(stream >> std::boolalpha >> number) || stream.peek() != EOF) {
    throw std::runtime_error("\"" + text + "\" is not a value of the type expected there");
  }
  return number;
}

struct Call {
  std::string method;
  std::vector<std::string> inputs;  // as the usage text describes them
};

// Makes the call `repeats` times and prints one line of JSON, with the median of each time.
// Output tensor i is written to `<output_prefix><i>.bin`, unless the prefix is empty.
void run(Model& model, const Call& call, size_t repeats, const std::string& output_prefix);

}  // namespace anodize::runner
