#include "compiler/rewrite.h"

#include <set>

namespace anodize::simulator {
namespace {

using std::to_string;

// Each step replaces the text of some tokens. The space between tokens is kept, so clang's
// messages give the source's own line numbers.
class Rewriter {
 public:
  Rewriter(const Tokens& tokens, const std::vector<Kernel>& kernels)
      : tokens_(tokens), kernels_(kernels) {
    for (int index = 0; index < tokens.size(); ++index) {
      spaces_.emplace_back(tokens[index].space);
      output_.emplace_back(tokens[index].text);
      if (tokens[index].scope == Scope::Class && tokens[tokens[index].enclosing] == "{") {
        members_.insert(tokens[index].text);
      }
    }
  }

  // Runs one step on every token.
  template <class... Arguments>
  void each(void (Rewriter::*step)(int, const Arguments&...), const Arguments&... arguments) {
    for (int index = 0; index < tokens_.size(); ++index) {
      (this->*step)(index, arguments...);
    }
  }

  std::string text() const {
    std::string text;
    for (int index = 0; index < tokens_.size(); ++index) {
      text += spaces_[index] + output_[index];
    }
    return text + "\n";
  }

  // Assembly could read a file while it is compiled, and a raw string could hide it from us.
  void refuse_escapes(int index) {
    const Token& token = tokens_[index];
    bool is_raw_string = token.text.ends_with('R') && tokens_[index + 1].kind == Kind::Literal;
    if (token.among({"asm", "__asm", "__asm__", "#", "\\"}) || is_raw_string) {
      tokens_.fail(index, "'" + std::string(token.text) + "' is not supported in Metal");
    }
  }

  // 1.0 -> 1.0f    1.0h -> 1.0f16    1.0bf -> bfloat(1.0f)
  void floating_literal(int index) {
    std::string& text = output_[index];
    bool is_hexadecimal = text.starts_with("0x") || text.starts_with("0X");
    if (tokens_[index].kind != Kind::Number ||
        text.find_first_of(is_hexadecimal ? "pP" : ".eE") == text.npos) {
      return;
    }
    size_t digits = text.find_last_of("0123456789.") + 1;
    Token suffix{.text = tokens_[index].text.substr(digits)};
    if (suffix.among({"bf", "BF"})) {
      text = "bfloat(" + text.substr(0, digits) + "f)";
    } else if (suffix.among({"h", "H"})) {
      text = text.substr(0, digits) + "f16";
    } else if (suffix == "") {
      text += "f";
    }
  }

  // v.zx -> v.__swizzle<2, 0>(), unless some struct has a member of that name.
  void swizzle(int index) {
    std::string_view name = tokens_[index].text;
    if (!tokens_[index - 1].among({".", "->"}) || name.size() < 2 || name.size() > 4 ||
        members_.contains(name)) {
      return;
    }
    for (std::string_view letters : {"xyzw", "rgba"}) {
      if (name.find_first_not_of(letters) == name.npos) {
        bool is_assigned = tokens_[index + 1].among(
            {"=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>="});
        output_[index] = is_assigned ? "template __swizzle_target<" : "template __swizzle<";
        for (char letter : name) {
          output_[index] += to_string(letters.find(letter)) + ",";
        }
        output_[index].back() = '>';
        output_[index] += "()";
      }
    }
  }

  // Attributes are erased. A function constant's becomes its initializer.
  void attribute(int index, const Constants& constants) {
    if (tokens_[index] == "kernel" && tokens_[index].scope == Scope::Namespace) {
      output_[index].clear();
    }
    if (!tokens_.starts_attribute(index)) {
      return;
    }
    erase(index, tokens_.skip(index));
    for (const Attribute& attribute : attributes_at(tokens_, index)) {
      if (attribute.name == "function_constant" && tokens_[tokens_[index].enclosing] != "(") {
        auto value = constants.find(integer_argument(tokens_, attribute));
        output_[index] = "= " + (value == constants.end() ? "{}" : value->second);
      }
    }
  }

  void address_space_as_cpp(int index) {
    if (tokens_[index].is_address_space()) {
      output_[index] = tokens_[index] == "constant" && !qualifies_method(index) ? "const" : "";
    }
  }

  void address_space_as_opencl(int index) {
    static const std::map<std::string_view, std::string> of_pointee = {
        {"device", "__DEVICE"},
        {"constant", "__CONSTANT"},
        {"threadgroup", "__THREADGROUP"},
        {"thread", "__THREAD"}};
    address_space_as_cpp(index);
    if (tokens_[index].is_address_space() && qualifies_pointee(index)) {
      output_[index] = of_pointee.at(tokens_[index].text);
    } else if (tokens_[index].is_address_space() && qualifies_method(index)) {
      output_[index] = tokens_[index] == "thread"        ? "__THREAD"
                       : tokens_[index] == "threadgroup" ? "__local"
                                                         : "__global";
    }
  }

  // A method with no address space is for `thread` objects in Metal, and for any in OpenCL.
  void default_method_space(int index) {
    const Token& token = tokens_[index];
    if (token != "(" || token.scope != Scope::Class || tokens_[token.enclosing] != "{") {
      return;
    }
    int after = token.partner + 1 + (tokens_[token.partner + 1] == "const");
    int earlier = tokens_.find(token.statement, {"static", "friend", ":", "{"});
    while (tokens_[earlier - 1].among({"public", "private", "protected"})) {
      earlier = tokens_.find(earlier + 1, {"static", "friend", ":", "{"});
    }
    bool is_class_head = tokens_[index - 1].among({"alignas", "__attribute__", "decltype"});
    if (tokens_[after] == "{" && earlier > index && !is_class_head) {
      output_[after - 1] += " __THREAD";
    }
  }

  // OpenCL finds no common type for two structs in different spaces, so the operands of `?:` become
  // values. A conditional that is a whole statement is left alone, as its operands may be void.
  void conditional_operands(int index) {
    bool is_used = tokens_[tokens_[index].enclosing] != "{";
    for (int at = tokens_[index].statement; tokens_[index] == "?" && at < index; ++at) {
      is_used |= tokens_[at] == "return" || tokens_[at].text.ends_with('=');
    }
    if (tokens_[index] != "?" || !is_used) {
      return;
    }
    int colon = index;
    for (int open = 1; open > 0; open += tokens_[colon] == "?" ? 1 : -1) {
      colon = tokens_.find(colon + 1, {"?", ":", ";"});
    }
    if (tokens_[colon] == ":") {
      output_[index] += " __msl::as_value()->*";
      output_[colon] += " __msl::as_value()->*";
    }
  }

  // threadgroup float a[8], b;  ->
  // struct __group0 { float a[8], b; }; auto& a = threadgroup_variable<0, __group0>().a; ...
  void threadgroup_variable(int index) {
    if (tokens_[index] != "threadgroup" || qualifies_pointee(index) || qualifies_method(index) ||
        tokens_.starts_attribute(index - 2) ||
        tokens_[tokens_[index].statement].among({"typedef", "using"})) {
      return;
    }
    auto kernel = std::ranges::find_if(kernels_, [&](const Kernel& kernel) {
      return kernel.body < index && index < tokens_[kernel.body].partner;
    });
    if (kernel == kernels_.end()) {
      tokens_.fail(index, "a threadgroup variable can be declared only in a kernel");
    }
    std::string number = to_string(threadgroup_variables_[kernel->body]++);
    std::string references;
    int end = index;
    do {
      int name_end = tokens_.find(end + 1, {"[", ",", ";", "="});
      end = tokens_.find(name_end, {",", ";", "=", "{"});
      std::string name(tokens_[name_end - 1].text);
      references += " auto& " + name + " = __msl::threadgroup_variable<" + number + ", __group" +
                    number + ">()." + name + ";";
    } while (tokens_[end] == ",");
    if (tokens_[end] != ";") {
      tokens_.fail(index, "a threadgroup variable cannot have an initializer");
    }
    output_[tokens_[index].statement].insert(0, "struct __group" + number + " { ");
    output_[end] = "; };" + references;
  }

  // (device T*)p -> (T*)(checked_pointer<T*>)p, and likewise for reinterpret_cast.
  void check_pointer_cast(int index) {
    bool is_named = tokens_[index - 1] == "reinterpret_cast";
    int close = tokens_.skip(index) - 1;
    bool is_c_style =
        tokens_[index] == "(" && tokens_[index].scope == Scope::Block &&
        (tokens_[index - 1].kind != Kind::Word || tokens_[index - 1] == "return") &&
        (tokens_[close + 1].kind == Kind::Word || tokens_[close + 1].among({"(", "&"}));
    if (!(is_named || is_c_style) || tokens_[close - 1] != "*") {
      return;
    }
    std::string type;
    for (int at = index + 1; at < close; ++at) {
      type += output_[at] + " ";
    }
    std::string checked = "__msl::checked_pointer<" + type + ", __LINE__>";
    if (is_named) {
      output_[index - 1] = "static_cast";
      output_[close + 1] += "(" + checked + ")(";
      output_[tokens_.skip(close + 1) - 1] += ")";
    } else {
      output_[close] += "(" + checked + ")";
    }
  }

  // Overloads that differed only in address space are now the same: the first one stays.
  void merge_overload(int index) {
    if (tokens_[index] != "{" || tokens_[index].scope == Scope::Block) {
      return;
    }
    int first = tokens_[index].statement;
    int end = tokens_.skip(index);
    std::string key = to_string(tokens_[index].enclosing);
    bool has_space = false;
    for (int at = first; at < end; ++at) {
      has_space |= at < index && tokens_[at].is_address_space();
      key += output_[at] == "const" && key.ends_with("const") ? "" : output_[at];
    }
    if (!definitions_.insert(key).second && has_space) {
      erase(first, end);
    }
  }

  // Pragmas are hints about loops. They become comments.
  void drop_pragmas(int index) {
    for (size_t at; (at = spaces_[index].find("#pragma")) != std::string::npos;) {
      spaces_[index].replace(at, 1, "//");
    }
  }

  // Only the requested kernel is compiled, into its entry point.
  void keep_only(const Kernel& kept) {
    for (const Kernel& kernel : kernels_) {
      if (kernel.instantiation >= 0) {
        erase(kernel.instantiation, tokens_.find(kernel.instantiation, {";"}));
      } else if (kernel.body != kept.body && !kernel.is_template) {
        erase(kernel.body + 1, tokens_[kernel.body].partner);
      }
    }
    drop_unused_declarations(kept);
    int result_type = tokens_.find(tokens_[kept.body].statement, {"void"});
    output_[result_type].insert(0, "__INLINE ");
    output_[kept.body] += " (void)__msl::reflect_thread_limit<int(" + kept.thread_limit + ")>;";
  }

 private:
  // A library may hold many kernels, each after structs and typedefs of its own. With the others'
  // gone, a kernel's code has the same key in the cache whichever library it came from.
  void drop_unused_declarations(const Kernel& kept) {
    if (std::ranges::count(kernels_, false, &Kernel::is_template) < 2 || kept.instantiation >= 0) {
      return;
    }
    std::vector<int> starts = {0};
    for (int index = 0; index < tokens_.size();
         index = std::max(index, tokens_[index].partner) + 1) {
      int last = std::max(index, tokens_[index].partner);
      if (tokens_[last] == ";" || (tokens_[last] == "}" && tokens_[last + 1] != ";")) {
        starts.push_back(last + 1);
      }
    }
    std::set<std::string_view> used;
    for (size_t number = starts.size() - 1; number-- > 0;) {
      int first = starts[number];
      int end = starts[number + 1];
      bool is_struct = tokens_[first] == "struct" && tokens_[first + 2] == "{";
      bool is_typedef = tokens_[first] == "typedef" && tokens_[end - 2].kind == Kind::Word;
      bool is_other_kernel = std::ranges::any_of(kernels_, [&](const Kernel& kernel) {
        return &kernel != &kept && kernel.instantiation < 0 && !kernel.is_template &&
               tokens_[kernel.body].partner == end - 1;
      });
      bool is_unused =
          is_other_kernel || ((is_struct || is_typedef) &&
                              !used.contains(tokens_[is_struct ? first + 1 : end - 2].text));
      for (int index = first; index < end; ++index) {
        if (is_unused) {
          output_[index].clear();
          spaces_[index].clear();
        } else {
          used.insert(tokens_[index].text);
        }
      }
      if (!is_unused && spaces_[first].find("#pragma") == std::string::npos) {
        spaces_[first] = "\n# " + to_string(tokens_[first].line) + " \"" +
                         std::string(tokens_[first].file) + "\"\n";
      }
    }
  }

  void erase(int first, int end) {
    for (int index = first; index < end; ++index) {
      output_[index].clear();
      drop_pragmas(index);
    }
  }

  bool qualifies_method(int index) const {
    int before = index - 1 - (tokens_[index - 1] == "const");
    return tokens_[before] == ")" && tokens_[index].scope != Scope::Block &&
           !tokens_[tokens_[before].partner - 1].among({"__attribute__", "alignas"});
  }

  // `thread float* p` or `thread float (&a)[4]`, but not `thread float a[4]`.
  bool qualifies_pointee(int index) const {
    int stop = tokens_.find(index, {"*", "&", "&&", "(", ";", "=", "[", ",", "{", ">", ":"});
    return !qualifies_method(index) &&
           tokens_[stop + (tokens_[stop] == "(")].among({"*", "&", "&&"});
  }

  const Tokens& tokens_;
  const std::vector<Kernel>& kernels_;
  std::vector<std::string> spaces_;
  std::vector<std::string> output_;
  std::set<std::string_view> members_;
  std::set<std::string> definitions_;
  std::map<int, int> threadgroup_variables_;  // how many, by their kernel's body
};

// The entry point takes the kernel's buffers in the order of their slots.
std::string entry_point(const Kernel& kernel) {
  std::map<int, const Parameter*> by_slot;
  for (const Parameter& parameter : kernel.parameters) {
    if (parameter.slot >= 0) {
      by_slot[parameter.slot] = &parameter;
    }
  }
  std::string buffers;
  std::string addresses;
  int rank = 0;
  for (auto [slot, parameter] : by_slot) {
    buffers += parameter->is_exclusive ? ", void* __restrict" : ", void*";
    buffers += " __buffer" + to_string(slot);
    addresses += ", __BUFFER(" + to_string(rank++) + ")";
  }
  std::string arguments;
  for (size_t index = 0; index < kernel.parameters.size(); ++index) {
    const Parameter& parameter = kernel.parameters[index];
    std::string type =
        "decltype(__msl::parameter<" + to_string(index) + ">(" + kernel.callee + "))";
    arguments += index > 0 ? ",\n" : "\n";
    if (parameter.slot < 0) {
      arguments += "__msl::position_argument<" + type + ">(__at." + parameter.position + "())";
    } else {
      arguments += "__msl::buffer_argument<" + type + ", " + to_string(parameter.slot) + ", bool(" +
                   parameter.condition + ")>(__buffer" + to_string(parameter.slot) + ")";
    }
  }
  return "#line 1 \"entry point\"\n__THREADS(__at" + buffers + ") { __FOR_EACH_THREAD(__at) " +
         kernel.callee + "(" + arguments + "); }\n__ENTRY(__at" + addresses + ")\n";
}

void rewrite_common(Rewriter& rewriter, const Constants& constants) {
  rewriter.each(&Rewriter::refuse_escapes);
  rewriter.each(&Rewriter::floating_literal);
  rewriter.each(&Rewriter::swizzle);
  rewriter.each(&Rewriter::attribute, constants);
  rewriter.each(&Rewriter::threadgroup_variable);
  rewriter.each(&Rewriter::merge_overload);
}

}  // namespace

std::string rewrite_as_cpp(const Tokens& tokens, const std::vector<Kernel>& kernels,
                           const Kernel& kernel, const Constants& constants, bool keep_pragmas) {
  Rewriter rewriter(tokens, kernels);
  if (!keep_pragmas) {
    rewriter.each(&Rewriter::drop_pragmas);
  }
  rewriter.each(&Rewriter::address_space_as_cpp);
  rewriter.each(&Rewriter::check_pointer_cast);
  rewrite_common(rewriter, constants);
  rewriter.keep_only(kernel);
  return rewriter.text() + entry_point(kernel);
}

std::string rewrite_as_opencl(const Tokens& tokens, const std::vector<Kernel>& kernels) {
  Rewriter rewriter(tokens, kernels);
  rewriter.each(&Rewriter::address_space_as_opencl);
  rewriter.each(&Rewriter::default_method_space);
  rewriter.each(&Rewriter::conditional_operands);
  rewrite_common(rewriter, {});
  return rewriter.text();
}

}  // namespace anodize::simulator
