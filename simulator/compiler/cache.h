// Compiled results on disk, named by a hash of all that they depend on.
#pragma once

#include <filesystem>
#include <functional>
#include <string>

namespace anodize::simulator {

// 128 bits of XXH3, in hexadecimal.
std::string digest(std::string_view bytes);

class Cache {
 public:
  // Entries become native code, so a folder that another user could write to is refused.
  explicit Cache(std::filesystem::path folder);

  using Make = std::function<std::string()>;

  // The entry for `key`, made and stored if it is missing or damaged.
  std::string get(std::string_view key, const Make& make) const;
  // The same for an entry that another program reads.
  std::filesystem::path get_file(std::string_view key, const Make& make) const;

 private:
  std::filesystem::path folder_;
};

}  // namespace anodize::simulator
