#include "compiler/kernels.h"

#include <bitset>
#include <charconv>

namespace anodize::simulator {
namespace {

std::optional<Attribute> find_attribute(const Tokens& tokens, int first, int end,
                                        std::string_view name) {
  for (int index = first; index < end; index = tokens.skip(index)) {
    if (tokens.starts_attribute(index)) {
      for (const Attribute& attribute : attributes_at(tokens, index)) {
        if (attribute.name == name) {
          return attribute;
        }
      }
    }
  }
  return std::nullopt;
}

Parameter read_parameter(const Tokens& tokens, int first, int end,
                         std::bitset<kBufferSlots>& taken) {
  Parameter parameter;
  if (auto condition = find_attribute(tokens, first, end, "function_constant")) {
    parameter.condition = tokens.join(condition->first, condition->end);
  }
  int attributes = std::min(tokens.find(first, {"["}), end);
  parameter.is_constant = tokens.contains(first, end, "constant");
  if (!parameter.is_constant && !tokens.contains(first, end, "device")) {
    if (!tokens.starts_attribute(attributes) || tokens.find(first, {"*", "&"}) < end) {
      tokens.fail(first, "a kernel's argument is a device or constant buffer, or a position");
    }
    parameter.position = tokens[attributes + 2].text;
    return parameter;
  }
  if (auto buffer = find_attribute(tokens, first, end, "buffer")) {
    parameter.slot = integer_argument(tokens, *buffer);
  } else {
    for (parameter.slot = 0; parameter.slot < kBufferSlots && taken[parameter.slot];) {
      ++parameter.slot;
    }
  }
  if (parameter.slot >= kBufferSlots) {
    tokens.fail(first, "a kernel has 31 buffer slots, 0 to 30");
  }
  if (taken[parameter.slot]) {
    tokens.fail(first, "buffer slot " + std::to_string(parameter.slot) + " is used twice");
  }
  taken[parameter.slot] = true;
  // A compiler moves accesses through a `restrict` pointer across barriers.
  parameter.is_exclusive = parameter.is_constant ||
                           tokens.find(first, {"const"}) < tokens.find(first, {"*", "&"}) ||
                           !tokens.contains(0, tokens.size(), "mem_device");
  return parameter;
}

// `open` is the parenthesis after the kernel's name.
Kernel read_definition(const Tokens& tokens, int open) {
  Kernel kernel;
  int first = tokens[open].statement;
  kernel.name = kernel.callee = tokens[open - 1].text;
  kernel.is_template = tokens[first] == "template";
  kernel.body = tokens.find(open, {"{"});
  if (!tokens.contains(first, open, "void")) {
    tokens.fail(open, "a kernel returns void");
  }
  if (auto limit = find_attribute(tokens, first, open, "max_total_threads_per_threadgroup")) {
    kernel.thread_limit = tokens.join(limit->first, limit->end);
  }
  std::bitset<kBufferSlots> taken;
  for (int start = open + 1, end = start; start < tokens[open].partner; start = end + 1) {
    end = tokens.find(start, {","});
    kernel.parameters.push_back(read_parameter(tokens, start, end, taken));
  }
  return kernel;
}

// template [[host_name("name")]] [[kernel]] decltype(f<T>) f<T>;   or   ... void f<T>(parameters);
Kernel read_instantiation(const Tokens& tokens, int first, const std::vector<Kernel>& earlier) {
  int arguments = tokens.find(first, {"<", ";"});
  auto pattern = std::ranges::find(earlier, tokens[arguments - 1].text, &Kernel::callee);
  if (pattern == earlier.end()) {
    tokens.fail(first, "this instantiates no kernel template");
  }
  Kernel kernel = *pattern;
  kernel.is_template = false;
  kernel.instantiation = first;
  kernel.name = kernel.callee = tokens.join(arguments - 1, tokens.skip(arguments));
  return kernel;
}

std::string string_argument(const Tokens& tokens, const Attribute& attribute) {
  std::string text;
  for (int index = attribute.first; index < attribute.end; ++index) {
    text += tokens[index].text.substr(1, tokens[index].text.size() - 2);
  }
  return text;
}

}  // namespace

std::vector<Attribute> attributes_at(const Tokens& tokens, int index) {
  std::vector<Attribute> attributes;
  for (int at = index + 2; at < tokens[index + 1].partner; at = tokens.find(at, {","}) + 1) {
    Attribute& attribute = attributes.emplace_back(tokens[at].text);
    if (tokens[at + 1] == "(") {
      attribute.first = at + 2;
      attribute.end = tokens[at + 1].partner;
    }
  }
  return attributes;
}

int integer_argument(const Tokens& tokens, const Attribute& attribute) {
  std::string text = tokens.join(attribute.first, attribute.end);
  int value = -1;
  if (std::from_chars(text.data(), text.data() + text.size(), value).ptr != text.end().base() ||
      value < 0) {
    tokens.fail(attribute.first,
                "the simulator needs a plain number in [[" + std::string(attribute.name) + "]]");
  }
  return value;
}

std::vector<Kernel> find_kernels(const Tokens& tokens) {
  std::vector<Kernel> kernels;
  for (int index = 0; index < tokens.size(); ++index) {
    if (tokens[index] != "kernel" || tokens[index].scope != Scope::Namespace) {
      continue;
    }
    int first = tokens[index].statement;
    int end = tokens.find(first, {";", "{"});
    if (tokens[first] == "template" && tokens[first + 1] != "<") {
      kernels.push_back(read_instantiation(tokens, first, kernels));
    } else if (tokens[end] == "{" && tokens[end - 1] == ")") {
      kernels.push_back(read_definition(tokens, tokens[end - 1].partner));
    } else {
      continue;
    }
    if (auto host_name = find_attribute(tokens, first, end, "host_name")) {
      kernels.back().name = string_argument(tokens, *host_name);
    }
  }
  return kernels;
}

}  // namespace anodize::simulator
