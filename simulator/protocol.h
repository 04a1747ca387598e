// What the host and the worker say to each other. The host asks, and the worker gives one Reply.
#pragma once

#include <sys/socket.h>

#include <atomic>
#include <cstdint>
#include <vector>

#include "system.h"

namespace anodize::simulator {

// The worker's only two descriptors.
constexpr int kSocketDescriptor = 3;
constexpr int kHeapDescriptor = 4;

// A buffer's place in the heap: one sparse file in memory, in which no place is used twice.
struct Storage {
  uint64_t position = 0;
  uint64_t length = 0;

  uint64_t mapped_length() const { return round_up(length, getpagesize()); }
  // The bytes lie at the end of their pages, so that an overrun faults at once.
  uint64_t lead() const { return mapped_length() - round_up(length, 16); }
};

// The heap's first page. It outlives the worker, and so can say why that died.
struct StatusPage {
  std::atomic<uint32_t> running_dispatch;
  char last_words[512];
};

// An argument is at `offset` in `storage` or, if that is empty, in Request::bytes.
struct Binding {
  Storage storage;
  uint64_t offset = 0;
  uint64_t length = UINT64_MAX;  // of what the kernel may touch, if a test has said
};

struct Dispatch {
  uint64_t kernel;
  uint32_t threadgroups[3];
  uint32_t threads[3];
  uint32_t first_binding;
  uint32_t binding_count;
  uint64_t follows_barrier;  // if 0, it may overlap the dispatch before it
};

// The worker does all of this, in this order. Most requests leave most of it empty.
struct Request {
  std::vector<uint64_t> released_kernels;
  std::vector<Storage> released_buffers;
  uint64_t kernel = 0;
  std::vector<char> code;  // to load as `kernel`
  std::vector<Storage> uploads;
  std::vector<Dispatch> dispatches;
  std::vector<Binding> bindings;
  std::vector<char> bytes;
  std::vector<Storage> downloads;

  template <class Visit>
  void for_each_list(Visit visit) {
    visit(released_kernels);
    visit(released_buffers);
    visit(code);
    visit(uploads);
    visit(dispatches);
    visit(bindings);
    visit(bytes);
    visit(downloads);
  }
};

// Of a fixed size, because the worker has run a file's code and the host does not trust it.
struct Reply {
  uint32_t thread_limit = 0;  // of the kernel loaded
  double seconds = 0;         // that the dispatches took
  bool failed = false;
  char text[512] = {};  // why it failed; in the first reply, the processor's name
};

// Both return false if the other side has gone.
inline bool send_bytes(int socket, const void* bytes, size_t length) {
  for (size_t done = 0; done < length;) {
    const char* rest = static_cast<const char*>(bytes) + done;
    ssize_t sent = TEMP_FAILURE_RETRY(send(socket, rest, length - done, MSG_NOSIGNAL));
    if (sent <= 0) {
      return false;
    }
    done += sent;
  }
  return true;
}

inline bool receive_bytes(int socket, void* bytes, size_t length) {
  for (size_t done = 0; done < length;) {
    char* rest = static_cast<char*>(bytes) + done;
    ssize_t received = TEMP_FAILURE_RETRY(recv(socket, rest, length - done, 0));
    if (received <= 0) {
      return false;
    }
    done += received;
  }
  return true;
}

inline bool send_request(int socket, Request& request) {
  std::string message;
  auto append = [&](const void* bytes, size_t length) {
    message.append(static_cast<const char*>(bytes), length);
  };
  append(&request.kernel, sizeof(request.kernel));
  request.for_each_list([&](auto& list) {
    size_t count = list.size();
    append(&count, sizeof(count));
    append(list.data(), count * sizeof(list[0]));
  });
  return send_bytes(socket, message.data(), message.size());
}

inline bool receive_request(int socket, Request& request) {
  bool open = receive_bytes(socket, &request.kernel, sizeof(request.kernel));
  request.for_each_list([&](auto& list) {
    size_t count = 0;
    open = open && receive_bytes(socket, &count, sizeof(count));
    list.resize(count);
    open = open && receive_bytes(socket, list.data(), count * sizeof(list[0]));
  });
  return open;
}

}  // namespace anodize::simulator
