// anodize_msl_lint FILE...: lints the files as one source, in order. "-" is standard input.
#include <anodize_simulator.h>

#include <fstream>
#include <iomanip>
#include <iostream>
#include <sstream>

int main(int count, char** arguments) {
  if (count < 2) {
    std::cerr << "usage: anodize_msl_lint FILE...\n";
    return 2;
  }
  std::ostringstream source;
  for (int index = 1; index < count; ++index) {
    std::string path = arguments[index];
    std::ifstream file(path == "-" ? "/dev/stdin" : path);
    if (!file) {
      std::cerr << "cannot read " << path << "\n";
      return 2;
    }
    source << "#line 1 " << std::quoted(path) << "\n"
           << std::string(std::istreambuf_iterator<char>(file), {}) << "\n";
  }
  std::string message = anodize_simulator_lint(source.str().c_str());
  std::cerr << message << (message.empty() ? "" : "\n");
  return message.empty() ? 0 : 1;
}
