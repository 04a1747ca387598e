// Preprocessed MSL as tokens, with as much of its structure as rewriting and linting need.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace anodize::simulator {

// The source is at fault. The message is in a compiler's form: "file:line: error: ...".
struct CompileError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

enum class Kind { Word, Number, Literal, Symbol, End };
enum class Scope { Namespace, Class, Block };

struct Token {
  Kind kind = Kind::End;
  std::string_view text;
  std::string_view space;  // what precedes it: blanks, line markers and pragmas
  std::string_view file;
  int line = 0;
  int partner = -1;    // of a bracket: the other bracket
  int enclosing = -1;  // the innermost open bracket
  int statement = 0;   // the first token after the last `;`, `{` or `}`
  Scope scope = Scope::Namespace;

  bool operator==(std::string_view other) const { return text == other; }
  bool among(std::initializer_list<std::string_view> texts) const {
    return std::ranges::find(texts, text) != texts.end();
  }
  bool is_address_space() const { return among({"device", "constant", "threadgroup", "thread"}); }
};

// Tokens refer to the text that they were read from, which must outlive them.
class Tokens {
 public:
  explicit Tokens(std::string_view preprocessed);

  int size() const { return static_cast<int>(tokens_.size()); }
  // Any index outside the source gives an End token, so looking around needs no bounds check.
  const Token& operator[](int index) const;

  // The next token at this nesting: a bracket or a template's arguments are stepped over whole.
  int skip(int index) const;
  // The first token from `index` on, at this nesting, that is one of `texts` or closes a bracket.
  int find(int index, std::initializer_list<std::string_view> texts) const;
  bool contains(int first, int end, std::string_view text) const;
  bool starts_attribute(int index) const;
  std::string join(int first, int end) const;

  [[noreturn]] void fail(int index, const std::string& message) const;

 private:
  void read(std::string_view text);
  void match_brackets();
  Scope scope_opened_by(int brace) const;

  std::vector<Token> tokens_;
};

}  // namespace anodize::simulator
