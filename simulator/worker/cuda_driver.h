// The part of NVIDIA's driver API that the executor uses. It is found at run time, so building
// needs no CUDA.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace anodize::simulator::cuda {

using Handle = void*;  // a context, module, function, stream, event, graph or node
using Address = uint64_t;

constexpr int kMaxThreadsPerBlock = 0;  // CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK

// CUDA_KERNEL_NODE_PARAMS_v1.
struct KernelNode {
  Handle function;
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes = 0;
  void** parameters = nullptr;
  void** extra = nullptr;
};

inline void* symbol(const char* name) {
  static void* library = dlopen("libcuda.so.1", RTLD_NOW);
  void* address = library ? dlsym(library, name) : nullptr;
  if (address == nullptr) {
    throw std::runtime_error(std::string("NVIDIA's driver (libcuda.so.1) is missing, or has no ") +
                             name);
  }
  return address;
}

// Calling one throws if the driver reports an error.
template <class... Parameters>
struct Call {
  const char* name;

  void operator()(Parameters... arguments) const {
    if (int result = reinterpret_cast<int (*)(Parameters...)>(symbol(name))(arguments...)) {
      const char* reason = "unknown error";
      reinterpret_cast<int (*)(int, const char**)>(symbol("cuGetErrorString"))(result, &reason);
      throw std::runtime_error(std::string(name) + ": " + (reason ? reason : "unknown error"));
    }
  }
};

constexpr Call<unsigned> init{"cuInit"};
constexpr Call<int*, int> get_device{"cuDeviceGet"};
constexpr Call<char*, int, int> get_name{"cuDeviceGetName"};
constexpr Call<Handle*, int> retain_context{"cuDevicePrimaryCtxRetain"};
constexpr Call<Handle> set_context{"cuCtxSetCurrent"};
constexpr Call<> synchronize{"cuCtxSynchronize"};

constexpr Call<Handle*, const void*> load_module{"cuModuleLoadData"};
constexpr Call<Handle> unload_module{"cuModuleUnload"};
constexpr Call<Handle*, Handle, const char*> get_function{"cuModuleGetFunction"};
constexpr Call<int*, int, Handle> get_attribute{"cuFuncGetAttribute"};

constexpr Call<Address*, size_t> allocate{"cuMemAlloc_v2"};
constexpr Call<Address> free{"cuMemFree_v2"};
constexpr Call<Address, unsigned char, size_t> fill{"cuMemsetD8_v2"};
constexpr Call<Address, const void*, size_t> upload{"cuMemcpyHtoD_v2"};
constexpr Call<void*, Address, size_t> download{"cuMemcpyDtoH_v2"};

constexpr Call<Handle*, unsigned> create_event{"cuEventCreate"};
constexpr Call<float*, Handle, Handle> elapsed_milliseconds{"cuEventElapsedTime"};

constexpr Call<Handle*, unsigned> create_graph{"cuGraphCreate"};
constexpr Call<Handle> destroy_graph{"cuGraphDestroy"};
constexpr Call<Handle*, Handle, const Handle*, size_t, const KernelNode*> add_kernel_node{
    "cuGraphAddKernelNode"};
constexpr Call<Handle*, Handle, const Handle*, size_t, Handle> add_event_node{
    "cuGraphAddEventRecordNode"};
constexpr Call<Handle*, Handle, uint64_t> instantiate{"cuGraphInstantiateWithFlags"};
constexpr Call<Handle> destroy_executable{"cuGraphExecDestroy"};
constexpr Call<Handle, Handle, const KernelNode*> update_kernel_node{
    "cuGraphExecKernelNodeSetParams"};
constexpr Call<Handle, Handle> upload_graph{"cuGraphUpload"};
constexpr Call<Handle, Handle> launch_graph{"cuGraphLaunch"};

}  // namespace anodize::simulator::cuda
