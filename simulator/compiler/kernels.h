// Finds a source's entry points and what their attributes say.
#pragma once

#include <optional>

#include "compiler/tokens.h"

namespace anodize::simulator {

struct Attribute {
  std::string_view name;
  int first = 0;  // the tokens of its argument
  int end = 0;
};

struct Parameter {
  int slot = -1;                   // of a buffer; -1 for a position in the grid
  bool is_constant = false;        // a buffer in the `constant` address space
  bool is_exclusive = false;       // no other pointer or thread changes what it points to
  std::string condition = "true";  // the function constant that makes it optional
  std::string position;            // the attribute, such as "thread_position_in_grid"
};

struct Kernel {
  std::string name;    // what the host asks for
  std::string callee;  // how C++ calls it: a name, and template arguments if it has any
  std::vector<Parameter> parameters;
  int body = 0;            // the opening brace
  int instantiation = -1;  // the first token of its explicit instantiation
  bool is_template = false;
  std::string thread_limit = "1024";  // an expression
};

constexpr int kBufferSlots = 31;

// The attributes in the `[[...]]` that starts at `index`.
std::vector<Attribute> attributes_at(const Tokens& tokens, int index);
int integer_argument(const Tokens& tokens, const Attribute& attribute);

// A kernel template appears once as itself, and once for each instantiation.
std::vector<Kernel> find_kernels(const Tokens& tokens);

}  // namespace anodize::simulator
