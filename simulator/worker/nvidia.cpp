// The NVIDIA executor. Buffers stay on the GPU, and a command buffer is replayed as a CUDA graph
// between two events, so that its time is the GPU's alone.
#include <algorithm>
#include <map>
#include <optional>

#include "worker/cuda_driver.h"
#include "worker/executor.h"

namespace anodize::simulator {
namespace {

using cuda::Address;
using cuda::Handle;

constexpr size_t kMaxGraphs = 256;
constexpr uint32_t kMaxGridHeight = 65535;

class DeviceMemory {
 public:
  explicit DeviceMemory(size_t length) : length(length) {
    cuda::allocate(&address, length);
    cuda::fill(address, 0, length);
  }
  DeviceMemory(const DeviceMemory&) = delete;
  ~DeviceMemory() { cuda::free(address); }

  const size_t length;
  Address address = 0;
};

struct Module {
  explicit Module(const std::string& ptx) {
    cuda::load_module(&module, ptx.c_str());
    cuda::get_function(&function, module, "anodize_entry");
  }
  Module(const Module&) = delete;
  ~Module() { cuda::unload_module(module); }

  Handle module = nullptr;
  Handle function = nullptr;
};

// A dispatch with its addresses resolved.
struct Launch {
  Handle function;
  Dispatch dispatch;
  std::vector<Address> addresses;

  // The node refers to `parameters`, which refers to this.
  cuda::KernelNode node(std::vector<void*>& parameters) {
    auto& [width, height, depth] = dispatch.threads;
    parameters = {&width, &height, &depth};
    for (Address& address : addresses) {
      parameters.push_back(&address);
    }
    auto [x, y, z] = dispatch.threadgroups;
    return {function, {x, y, z}, {width * height * depth, 1, 1}, 0, parameters.data()};
  }
};

class Graph {
 public:
  Graph(std::vector<Launch> launches, Handle start, Handle end) : launches_(std::move(launches)) {
    cuda::create_graph(&graph_, 0);
    // Each launch waits for all those between the last two barriers.
    std::vector<Handle> before;
    std::vector<Handle> since_barrier(1);
    cuda::add_event_node(since_barrier.data(), graph_, nullptr, 0, start);
    for (Launch& launch : launches_) {
      if (launch.dispatch.follows_barrier) {
        before = std::exchange(since_barrier, {});
      }
      std::vector<void*> parameters;
      cuda::KernelNode node = launch.node(parameters);
      cuda::add_kernel_node(&nodes_.emplace_back(), graph_, before.data(), before.size(), &node);
      since_barrier.push_back(nodes_.back());
    }
    Handle last;
    cuda::add_event_node(&last, graph_, since_barrier.data(), since_barrier.size(), end);
    cuda::instantiate(&executable_, graph_, 0);
  }
  Graph(const Graph&) = delete;
  ~Graph() {
    cuda::destroy_executable(executable_);
    cuda::destroy_graph(graph_);
  }

  // `launches` differ from the graph's in their grids at most, as attention's does with position.
  void run(std::vector<Launch>& launches) {
    for (size_t index = 0; index < launches.size(); ++index) {
      if (!std::ranges::equal(launches[index].dispatch.threadgroups,
                              launches_[index].dispatch.threadgroups)) {
        launches_[index] = launches[index];
        std::vector<void*> parameters;
        cuda::KernelNode node = launches_[index].node(parameters);
        cuda::update_kernel_node(executable_, nodes_[index], &node);
      }
    }
    cuda::upload_graph(executable_, nullptr);
    cuda::launch_graph(executable_, nullptr);
    cuda::synchronize();
  }

 private:
  std::vector<Launch> launches_;
  std::vector<Handle> nodes_;
  Handle graph_ = nullptr;
  Handle executable_ = nullptr;
};

class NvidiaExecutor : public Executor {
 public:
  NvidiaExecutor() {
    Handle context;
    cuda::init(0);
    cuda::get_device(&device_, 0);
    cuda::retain_context(&context, device_);
    cuda::set_context(context);
    cuda::create_event(&start_, 0);
    cuda::create_event(&end_, 0);
  }

  std::string name() override {
    char text[256];
    cuda::get_name(text, sizeof(text), device_);
    return text;
  }

  uint32_t load(uint64_t kernel, std::span<const char> code) override {
    std::string ptx(code.begin(), code.end());
    int limit = 0;
    cuda::get_attribute(&limit, cuda::kMaxThreadsPerBlock,
                        modules_.try_emplace(kernel, ptx).first->second.function);
    return limit;
  }

  void unload(uint64_t kernel) override {
    graphs_.clear();
    modules_.erase(kernel);
  }

  void release(Storage storage) override {
    graphs_.clear();
    buffers_.erase(storage.position);
  }

  void upload(Storage storage) override {
    cuda::upload(address_of(storage), map(storage).data() + storage.lead(), storage.length);
  }

  void download(Storage storage) override {
    cuda::download(map(storage).data() + storage.lead(), address_of(storage), storage.length);
  }

  double run(const Request& request) override {
    upload_inline_bytes(request.bytes);
    std::vector<Launch> launches;
    std::vector<uint64_t> key;
    for (const Dispatch& dispatch : request.dispatches) {
      const Launch& launch = launches.emplace_back(resolve(dispatch, request));
      key.insert(key.end(), {dispatch.kernel, dispatch.follows_barrier});
      key.insert(key.end(), std::begin(dispatch.threads), std::end(dispatch.threads));
      key.insert(key.end(), launch.addresses.begin(), launch.addresses.end());
    }
    if (graphs_.size() >= kMaxGraphs && !graphs_.contains(key)) {
      graphs_.clear();
    }
    status_page().running_dispatch = UINT32_MAX;  // a graph does not tell which one failed
    graphs_.try_emplace(key, launches, start_, end_).first->second.run(launches);
    float milliseconds = 0;
    cuda::elapsed_milliseconds(&milliseconds, start_, end_);
    return milliseconds / 1000;
  }

 private:
  static Mapping map(Storage storage) {
    return {storage.mapped_length(), PROT_READ | PROT_WRITE, kHeapDescriptor,
            off_t(storage.position)};
  }

  Address address_of(Storage storage) {
    return buffers_.try_emplace(storage.position, storage.length).first->second.address;
  }

  // What setBytes gave lies at a fixed address, so a graph stays valid when the values change.
  void upload_inline_bytes(const std::vector<char>& bytes) {
    if (!inline_bytes_ || inline_bytes_->length < bytes.size()) {
      inline_bytes_.emplace(round_up(bytes.size() + 1, 1 << 20));
    }
    cuda::upload(inline_bytes_->address, bytes.data(), bytes.size());
  }

  Launch resolve(const Dispatch& dispatch, const Request& request) {
    if (std::max(dispatch.threadgroups[1], dispatch.threadgroups[2]) > kMaxGridHeight) {
      throw std::runtime_error("an NVIDIA GPU allows 65535 threadgroups along y and along z");
    }
    Launch launch{modules_.at(dispatch.kernel).function, dispatch, {}};
    for (const auto& [storage, offset, length] :
         std::span(request.bindings).subspan(dispatch.first_binding, dispatch.binding_count)) {
      Address base = storage.length == 0 ? inline_bytes_->address : address_of(storage);
      launch.addresses.push_back(base + offset);
    }
    return launch;
  }

  int device_ = 0;
  Handle start_ = nullptr;
  Handle end_ = nullptr;
  std::map<uint64_t, Module> modules_;
  std::map<uint64_t, DeviceMemory> buffers_;
  std::optional<DeviceMemory> inline_bytes_;
  std::map<std::vector<uint64_t>, Graph> graphs_;
};

}  // namespace

std::unique_ptr<Executor> make_nvidia_executor() {
  return std::make_unique<NvidiaExecutor>();
}

}  // namespace anodize::simulator
