#include "compiler/tokens.h"

#include <cctype>
#include <charconv>

namespace anodize::simulator {
namespace {

constexpr size_t kMaxTokens = 1 << 20;
constexpr int kMaxTemplateArgumentTokens = 512;

bool is_word_character(unsigned char c) {
  return std::isalnum(c) || c == '_' || c == '$' || c >= 0x80;
}

size_t number_length(std::string_view text) {
  size_t length = 1;
  for (; length < text.size(); ++length) {
    char c = text[length];
    bool sign =
        (c == '+' || c == '-') && std::string_view("eEpP").find(text[length - 1]) != text.npos;
    bool separator = c == '\'' && length + 1 < text.size() && is_word_character(text[length + 1]);
    if (!is_word_character(c) && c != '.' && !sign && !separator) {
      break;
    }
  }
  return length;
}

// 0 if the line ends first.
size_t literal_length(std::string_view text) {
  for (size_t length = 1; length < text.size() && text[length] != '\n'; ++length) {
    if (text[length] == text[0]) {
      return length + 1;
    }
    length += text[length] == '\\';
  }
  return 0;
}

// `>>` stays two tokens, since it may close two templates.
size_t symbol_length(std::string_view text) {
  for (std::string_view symbol : {"<<=", ">>=", "...", "::", "->", "<<", "&&", "||", "++", "--"}) {
    if (text.starts_with(symbol)) {
      return symbol.size();
    }
  }
  bool takes_equals = std::string_view("+-*/%&|^<>=!").find(text[0]) != text.npos;
  return takes_equals && text.substr(1).starts_with('=') ? 2 : 1;
}

std::pair<Kind, size_t> classify(std::string_view text) {
  auto is_digit = [&](size_t at) { return at < text.size() && text[at] >= '0' && text[at] <= '9'; };
  if (is_digit(0) || (text[0] == '.' && is_digit(1))) {
    return {Kind::Number, number_length(text)};
  }
  if (is_word_character(text[0])) {
    return {Kind::Word, std::ranges::find_if_not(text, is_word_character) - text.begin()};
  }
  if (text[0] == '"' || text[0] == '\'') {
    return {Kind::Literal, literal_length(text)};
  }
  return {Kind::Symbol, symbol_length(text)};
}

}  // namespace

Tokens::Tokens(std::string_view preprocessed) {
  read(preprocessed);
  match_brackets();
}

void Tokens::read(std::string_view text) {
  Token token;
  size_t space_start = 0;
  for (size_t at = 0; at < text.size();) {
    std::string_view rest = text.substr(at);
    if (rest[0] == '#' && (at == 0 || text[at - 1] == '\n')) {
      std::string_view directive = rest.substr(0, rest.find('\n'));
      at += directive.size();
      if (size_t quote = directive.find('"'); directive.starts_with("# ") && quote != text.npos) {
        std::from_chars(directive.data() + 2, directive.data() + quote, token.line);
        token.file = directive.substr(quote + 1, directive.rfind('"') - quote - 1);
        --token.line;  // the marker numbers the line after it
      }
    } else if (std::isspace(static_cast<unsigned char>(rest[0]))) {
      token.line += text[at++] == '\n';
    } else {
      auto [kind, length] = classify(rest);
      token.kind = kind;
      token.text = rest.substr(0, length);
      token.space = text.substr(space_start, at - space_start);
      tokens_.push_back(token);
      if (length == 0) {
        fail(size() - 1, "missing closing quote");
      }
      if (tokens_.size() > kMaxTokens) {
        fail(size() - 1, "the source has more than " + std::to_string(kMaxTokens) + " tokens");
      }
      space_start = at += length;
    }
  }
}

void Tokens::match_brackets() {
  int open = -1;
  int statement = 0;
  Scope scope = Scope::Namespace;
  for (int index = 0; index < size(); ++index) {
    Token& token = tokens_[index];
    if (token.among({")", "]", "}"})) {
      if ((*this)[open] != (token == ")" ? "(" : token == "]" ? "[" : "{")) {
        fail(index, "unmatched '" + std::string(token.text) + "'");
      }
      token.partner = open;
      tokens_[open].partner = index;
      scope = tokens_[open].scope;
      open = tokens_[open].enclosing;
    }
    token.enclosing = open;
    token.statement = statement;
    token.scope = scope;
    if (token.among({"(", "[", "{"})) {
      open = index;
    }
    if (token == "{") {
      scope = scope_opened_by(index);
    }
    if (token.among({";", "{", "}"})) {
      statement = index + 1;
    }
  }
  if (open >= 0) {
    fail(open, "unmatched '" + std::string(tokens_[open].text) + "'");
  }
}

Scope Tokens::scope_opened_by(int brace) const {
  int keyword =
      find(tokens_[brace].statement, {"namespace", "struct", "class", "union", "enum", "(", "{"});
  if ((*this)[keyword] == "namespace") {
    return Scope::Namespace;
  }
  return (*this)[keyword].among({"struct", "class", "union"}) ? Scope::Class : Scope::Block;
}

const Token& Tokens::operator[](int index) const {
  static constexpr Token end;
  return index >= 0 && index < size() ? tokens_[index] : end;
}

int Tokens::skip(int index) const {
  const Tokens& tokens = *this;
  if (tokens[index] == "<" && tokens[index - 1] != "operator") {
    int depth = 0;
    for (int at = index; at < index + kMaxTemplateArgumentTokens; ++at) {
      if (tokens[at].among({";", "{", ")", "]", "}"})) {
        break;  // a comparison after all
      }
      depth += (tokens[at] == "<") - (tokens[at] == ">");
      if (depth == 0) {
        return at + 1;
      }
      at = std::max(at, tokens[at].partner);
    }
  }
  return std::max(index, tokens[index].partner) + 1;
}

int Tokens::find(int index, std::initializer_list<std::string_view> texts) const {
  while (index < size() && !tokens_[index].among(texts) && !tokens_[index].among({")", "]", "}"})) {
    index = skip(index);
  }
  return index;
}

bool Tokens::contains(int first, int end, std::string_view text) const {
  for (int index = first; index < end; ++index) {
    if ((*this)[index] == text) {
      return true;
    }
  }
  return false;
}

bool Tokens::starts_attribute(int index) const {
  return (*this)[index] == "[" && (*this)[index + 1] == "[";
}

std::string Tokens::join(int first, int end) const {
  std::string text;
  for (int index = first; index < end; ++index) {
    text += index > first && !tokens_[index].space.empty() ? " " : "";
    text += tokens_[index].text;
  }
  return text;
}

void Tokens::fail(int index, const std::string& message) const {
  const Token& token = (*this)[std::min(index, size() - 1)];
  throw CompileError(std::string(token.file) + ":" + std::to_string(token.line) +
                     ": error: " + message);
}

}  // namespace anodize::simulator
