#include "worker/image.h"

#include <dlfcn.h>
#include <elf.h>

#include <cstring>
#include <map>
#include <vector>

namespace anodize::simulator {
namespace {

constexpr size_t kMaxImageBytes = 256 << 20;

template <class T>
std::span<const T> array_at(const char* base, size_t offset, size_t count) {
  return {reinterpret_cast<const T*>(base + offset), count};
}

}  // namespace

// The file is our own linker's output, and this process is confined, so it is not validated.
Image::Image(std::span<const char> elf) {
  const Elf64_Ehdr& header = array_at<Elf64_Ehdr>(elf.data(), 0, 1)[0];
  auto segments = array_at<Elf64_Phdr>(elf.data(), header.e_phoff, header.e_phnum);
  size_t length = 0;
  for (const Elf64_Phdr& segment : segments) {
    length = std::max(length, segment.p_vaddr + segment.p_memsz);
  }
  if (length > kMaxImageBytes) {
    throw std::runtime_error("the kernel's code and constants take more than 256 MB");
  }
  char* base = memory_.emplace(length, PROT_READ | PROT_WRITE).data();
  for (const Elf64_Phdr& segment : segments) {
    if (segment.p_type == PT_LOAD) {
      std::memcpy(base + segment.p_vaddr, elf.data() + segment.p_offset, segment.p_filesz);
    }
  }
  for (const Elf64_Phdr& segment : segments) {
    if (segment.p_type == PT_DYNAMIC) {
      link(base + segment.p_vaddr);
    }
  }
  // A kernel has no variables outside its threads, so nothing in it stays writable.
  __builtin___clear_cache(base, base + length);
  memory_->protect(0, length, PROT_READ | PROT_EXEC);
}

void Image::link(const void* dynamic_section) {
  char* base = memory_->data();
  std::map<int64_t, size_t> tags;
  for (auto* tag = static_cast<const Elf64_Dyn*>(dynamic_section); tag->d_tag != DT_NULL; ++tag) {
    tags[tag->d_tag] = tag->d_un.d_val;
  }

  // What the kernel does not define comes from the worker: cpu_abi.h, libm, memcpy and the like.
  std::vector<char*> addresses = {base};
  size_t symbol_count = array_at<Elf64_Word>(base, tags[DT_HASH], 2)[1];
  for (const Elf64_Sym& symbol :
       array_at<Elf64_Sym>(base, tags[DT_SYMTAB], symbol_count).subspan(1)) {
    std::string name = base + tags[DT_STRTAB] + symbol.st_name;
    void* address =
        symbol.st_shndx == SHN_UNDEF ? dlsym(RTLD_DEFAULT, name.c_str()) : base + symbol.st_value;
    if (address == nullptr) {
      throw std::runtime_error("undefined symbol " + name);
    }
    addresses.push_back(static_cast<char*>(address));
    needs_fibers |= name.starts_with("anodize_fiber_");
    if (name == "anodize_entry") {
      entry = reinterpret_cast<decltype(entry)>(address);
    }
  }

  // On x86-64 and Arm alike, each relocation that is left means "symbol (or base) plus addend".
  for (auto [table, bytes] : {std::pair{DT_RELA, DT_RELASZ}, {DT_JMPREL, DT_PLTRELSZ}}) {
    for (const Elf64_Rela& relocation :
         array_at<Elf64_Rela>(base, tags[table], tags[bytes] / sizeof(Elf64_Rela))) {
      char* value = addresses.at(ELF64_R_SYM(relocation.r_info)) + relocation.r_addend;
      std::memcpy(base + relocation.r_offset, &value, sizeof(value));
    }
  }
}

}  // namespace anodize::simulator
