#include "compiler/portability.h"

#include <map>
#include <optional>
#include <set>

namespace anodize::simulator {
namespace {

struct Function {
  int name;
  int body;  // the opening brace
};

// The function whose declaration starts at `first`, if that is a definition.
std::optional<Function> definition_at(const Tokens& tokens, int first) {
  int open = tokens.find(first, {"(", ";", "{", "="});
  while (tokens[open - 1].among({"__attribute__", "alignas", "decltype", "operator"})) {
    open = tokens.find(tokens.skip(open), {"(", ";", "{", "="});
  }
  if (tokens[open] != "(") {
    return std::nullopt;
  }
  int body = tokens.find(open, {"{", ";"});
  return tokens[body] == "{" ? std::optional<Function>({open - 1, body}) : std::nullopt;
}

// From Metal 4.1, `this` is otherwise generic, and a member no longer binds to a `thread` pointer.
void check_method(const Tokens& tokens, Function method) {
  int after = tokens.skip(method.name + 1);
  after += tokens[after] == "const";
  if (!tokens[after].is_address_space() &&
      !tokens.contains(tokens[method.name].statement, method.name, "static")) {
    tokens.fail(method.name, "a method needs an address space, such as `const thread`");
  }
}

// A pipeline has no call stack unless it asks for one. Overloads and templates are left out, since
// a name does not say which of them is called.
void check_recursion(const Tokens& tokens, const std::vector<Function>& functions) {
  std::map<std::string_view, std::vector<Function>> by_name;
  for (const Function& function : functions) {
    by_name[tokens[function.name].text].push_back(function);
  }
  std::erase_if(by_name, [&](const auto& entry) {
    return entry.second.size() > 1 || tokens[tokens[entry.second[0].name].statement] == "template";
  });
  for (const auto& [name, only] : by_name) {
    std::set<std::string_view> reached;
    for (std::vector<Function> pending = only; !pending.empty();) {
      int body = pending.back().body;
      pending.pop_back();
      for (int at = body; at < tokens[body].partner; ++at) {
        bool is_call = tokens[at + 1] == "(" && !tokens[at - 1].among({".", "->", "::"});
        if (is_call && tokens[at] == name) {
          tokens.fail(at, "'" + std::string(name) + "' is recursive");
        }
        if (is_call && by_name.contains(tokens[at].text) &&
            reached.insert(tokens[at].text).second) {
          pending.push_back(by_name.at(tokens[at].text)[0]);
        }
      }
    }
  }
}

// After `using namespace metal`, a global with the name of one of its types is ambiguous. These are
// the likeliest of the types that msl/ does not define.
void check_global_name(const Tokens& tokens, int index) {
  const Token& token = tokens[index];
  bool is_declared = tokens[index + 1].among({"(", "{", "=", ";", "["}) &&
                     tokens[token.enclosing].among({"", "{"});
  if (is_declared && token.among({"access", "address", "bias", "component", "coord", "decay",
                                  "extent", "filter", "level", "matrix", "mesh", "rank", "sampler",
                                  "tensor", "topology", "uniform"})) {
    tokens.fail(index, "'" + std::string(token.text) + "' clashes with a name in metal::");
  }
}

// Apple's is a vector of 64, of which a lane may use the first two.
void check_thread_elements(const Tokens& tokens, int index) {
  bool is_cast = tokens.contains(tokens[index].statement, index, "reinterpret_cast");
  if (tokens[tokens.skip(index + 1)] != "[" && !is_cast) {
    tokens.fail(index, "thread_elements() is not a vector of two: index it");
  }
}

}  // namespace

void lint_portability(const Tokens& tokens) {
  std::vector<Function> functions;
  for (int index = 0; index < tokens.size(); ++index) {
    const Token& token = tokens[index];
    if (token == "thread_elements") {
      check_thread_elements(tokens, index);
    }
    if (token.scope == Scope::Namespace) {
      check_global_name(tokens, index);
    }
    if (token.statement != index || token.scope == Scope::Block || token == "}") {
      continue;
    }
    if (std::optional<Function> function = definition_at(tokens, index)) {
      functions.push_back(*function);
      if (token.scope == Scope::Class) {
        check_method(tokens, *function);
      }
    }
  }
  check_recursion(tokens, functions);
}

}  // namespace anodize::simulator
