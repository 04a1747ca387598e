#include "compiler/cache.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <mutex>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "system.h"

namespace anodize::simulator {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigestLength = 32;

// Readers see all of the file or none of it, whoever else writes it and whenever we are killed.
void publish(const fs::path& path, std::string_view bytes, bool durable) {
  std::string temporary = path.string() + ".XXXXXX";
  Descriptor file(checked(mkostemp(temporary.data(), O_CLOEXEC),
                          "write to the kernel cache " + path.parent_path().string()));
  write_all(file, bytes);
  if (durable) {
    checked(fsync(file), "flush " + temporary);
  }
  fs::rename(temporary, path);
}

}  // namespace

std::string digest(std::string_view bytes) {
  XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  char text[kDigestLength + 1];
  std::snprintf(text, sizeof(text), "%016lx%016lx", hash.high64, hash.low64);
  return text;
}

Cache::Cache(fs::path folder) : folder_(fs::absolute(folder / "").parent_path()) {
  fs::create_directories(folder_.parent_path());
  checked(mkdir(folder_.c_str(), S_IRWXU) == 0 || errno == EEXIST ? 0 : -1,
          "create the kernel cache " + folder_.string());
  struct stat status;
  checked(stat(folder_.c_str(), &status), "open the kernel cache " + folder_.string());
  if (status.st_uid != geteuid() || (status.st_mode & (S_IWGRP | S_IWOTH)) != 0) {
    throw std::runtime_error("the kernel cache " + folder_.string() +
                             " must belong to you, and only you may write to it");
  }
}

std::string Cache::get(std::string_view key, const Make& make) const {
  fs::path path = folder_ / digest(key);
  if (Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC)); file >= 0) {
    std::string entry = read_all(file);
    std::string value = entry.substr(std::min(entry.size(), kDigestLength));
    if (entry.starts_with(digest(value))) {
      return value;
    }
  }
  std::string value = make();
  publish(path, digest(value) + value, /*durable=*/false);
  return value;
}

fs::path Cache::get_file(std::string_view key, const Make& make) const {
  // Threads that compile at the same time all want the same precompiled header first.
  static std::mutex making;
  std::lock_guard lock(making);
  fs::path path = folder_ / (digest(key) + ".pch");
  if (!fs::exists(path)) {
    publish(path, make(), /*durable=*/true);
  }
  return path;
}

}  // namespace anodize::simulator
