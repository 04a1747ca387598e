#include "saved_session.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <cerrno>
#include <cstdio>
#include <cstring>

namespace anodize::text {

// It is followed by the tokens, the note, the states, the latest checkpoint, and a checksum of all
// that comes before.
struct SavedSession::Header {
  char magic[8];
  uint32_t version;
  uint32_t tokens;
  uint64_t fingerprint;
  uint64_t note_bytes;
  uint32_t furthest;
  uint32_t checkpoint_length;  // 0 if there is none
  uint32_t checkpoint_furthest;
  uint32_t unused;
};

namespace {

constexpr char kMagic[] = "ANDZTEXT";
constexpr uint32_t kVersion = 1;
using Checksum = uint64_t;

struct File {
  explicit File(int descriptor) : descriptor(descriptor) {}
  File(const File&) = delete;
  ~File() {
    if (!bytes.empty()) {
      munmap(const_cast<uint8_t*>(bytes.data()), bytes.size());
    }
    if (descriptor >= 0) {
      close(descriptor);
    }
  }

  // Both set errno if they fail. A mapping keeps a long cache out of the app's own memory.
  bool map() {
    struct stat status;
    if (fstat(descriptor, &status) != 0) {
      return false;
    }
    if (!S_ISREG(status.st_mode) || status.st_size == 0) {
      return true;
    }
    const void* data = mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
    if (data != MAP_FAILED) {
      bytes = {static_cast<const uint8_t*>(data), static_cast<size_t>(status.st_size)};
    }
    return data != MAP_FAILED;
  }

  bool write(const void* data, size_t length) const {
    constexpr size_t kLongestWrite = 1 << 30;  // Apple's systems refuse more than 2 GiB
    for (size_t done = 0; done < length;) {
      const ssize_t written = ::write(descriptor, static_cast<const char*>(data) + done,
                                      std::min(length - done, kLongestWrite));
      if (written < 0 && errno != EINTR) {
        return false;
      }
      done += std::max<ssize_t>(written, 0);
    }
    return true;
  }

  const int descriptor;
  std::span<const uint8_t> bytes;
};

}  // namespace

uint64_t SavedSession::file_length(const Cache& cache, const Header& header) {
  return sizeof header + header.tokens * sizeof(int32_t) + header.note_bytes +
         cache.count_bytes(header.furthest, true) +
         cache.count_bytes(header.checkpoint_furthest, false) + sizeof(Checksum);
}

Status SavedSession::save(Cache& cache, const char* path, std::span<const uint8_t> note) {
  EXPECT(!cache.model().is_own_file(path), BAD_FILE, "cannot write %s: it is the model", path);
  cache.leave_dropped_text();
  const Checkpoint none;
  const Checkpoint& checkpoint = cache.checkpoints_.empty() ? none : cache.checkpoints_.back();
  Header header{{},
                kVersion,
                static_cast<uint32_t>(cache.tokens_.size()),
                anodize_stream_fingerprint(cache.stream_),
                note.size(),
                static_cast<uint32_t>(cache.furthest_),
                static_cast<uint32_t>(checkpoint.length),
                static_cast<uint32_t>(checkpoint.furthest),
                0};
  std::memcpy(header.magic, kMagic, sizeof header.magic);

  std::string partial = std::string(path) + ".XXXXXX";
  File file(mkstemp(partial.data()));
  EXPECT(file.descriptor >= 0, BAD_FILE, "cannot write %s: %s", path, std::strerror(errno));
  bool is_written = file.write(&header, sizeof header) &&
                    file.write(cache.tokens_.data(), cache.tokens().size_bytes()) &&
                    file.write(note.data(), note.size());
  for (const Cache::Run& run : cache.runs(cache.furthest_, true)) {
    is_written = is_written && file.write(cache.bytes_of(run), run.length);
  }
  is_written =
      is_written && file.write(checkpoint.bytes.data(), checkpoint.bytes.size()) && file.map();
  const Checksum checksum = XXH3_64bits(file.bytes.data(), file.bytes.size());
  if (is_written && file.write(&checksum, sizeof checksum) && fsync(file.descriptor) == 0 &&
      std::rename(partial.c_str(), path) == 0) {
    return ANODIZE_OK;
  }
  const Status status = fail(ANODIZE_BAD_FILE, "cannot write %s: %s", path, std::strerror(errno));
  unlink(partial.c_str());
  return status;
}

Status SavedSession::check(const Cache& cache, std::span<const uint8_t> file, const char* path,
                           Header& header) {
  EXPECT(
      file.size() >= sizeof header.magic && !std::memcmp(file.data(), kMagic, sizeof header.magic),
      BAD_FILE, "%s is not a saved conversation", path);
  EXPECT(file.size() >= sizeof header + sizeof(Checksum), BAD_FILE,
         "%s is damaged: its end is missing", path);
  Checksum checksum;
  std::memcpy(&header, file.data(), sizeof header);
  std::memcpy(&checksum, file.last(sizeof checksum).data(), sizeof checksum);
  EXPECT(XXH3_64bits(file.data(), file.size() - sizeof checksum) == checksum, BAD_FILE,
         "%s is damaged: its checksum does not match", path);
  EXPECT(header.version == kVersion, BAD_FILE,
         "%s has format version %u, and this release of Anodize reads version %u", path,
         header.version, kVersion);
  EXPECT(header.fingerprint == anodize_stream_fingerprint(cache.stream_), BAD_FILE,
         "%s was saved with another model, or another export of this one", path);

  const Model& model = cache.model();
  const uint32_t furthest = std::max(header.furthest, header.checkpoint_furthest);
  EXPECT(furthest <= model.context || furthest > model.max_context, CONTEXT_FULL,
         "%s needs a context of %u tokens, and the model was opened with %zu", path, furthest,
         model.context);
  const bool has_checkpoint = header.checkpoint_length > 0;
  EXPECT(header.tokens <= header.furthest && header.furthest <= model.context &&
             header.checkpoint_length <= std::min(header.tokens, header.checkpoint_furthest) &&
             header.checkpoint_furthest <= (has_checkpoint ? model.context : 0) &&
             header.note_bytes <= file.size() && file_length(cache, header) == file.size(),
         BAD_FILE, "%s is damaged: its lengths do not agree", path);
  for (size_t index = 0; index < header.tokens; ++index) {
    uint32_t token;
    std::memcpy(&token, &file[sizeof header + index * sizeof token], sizeof token);
    const bool is_of_image = token > INT32_MAX && model.feature_width > 0;
    EXPECT(token < model.vocabulary || is_of_image, BAD_FILE,
           "%s is damaged: it holds the token %u", path, token);
  }
  return ANODIZE_OK;
}

Status SavedSession::restore(Cache& cache, const char* path, std::vector<uint8_t>& note) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  File file(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  EXPECT(file.descriptor >= 0 && file.map(), BAD_FILE, "cannot read %s: %s", path,
         std::strerror(errno));
  Header header;
  PASS(check(cache, file.bytes, path, header));

  cache.settle();
  cache.go_back({0, nullptr});
  const uint8_t* next = file.bytes.data() + sizeof header;
  const auto take = [&](size_t length) {
    return std::span(std::exchange(next, next + length), length);
  };
  cache.tokens_.resize(header.tokens);
  std::ranges::copy(take(header.tokens * sizeof(int32_t)),
                    reinterpret_cast<uint8_t*>(cache.tokens_.data()));
  const auto noted = take(header.note_bytes);
  note.assign(noted.begin(), noted.end());
  cache.copy_in(header.furthest, true, take(cache.count_bytes(header.furthest, true)).data());
  cache.furthest_ = header.furthest;
  cache.dropped_ = 0;
  if (header.checkpoint_length > 0) {
    const auto kept = take(cache.count_bytes(header.checkpoint_furthest, false));
    cache.checkpoints_.push_back(
        {header.checkpoint_length, header.checkpoint_furthest, {kept.begin(), kept.end()}});
  }
  return ANODIZE_OK;
}

}  // namespace anodize::text
