// These headers declare another release of FlatBuffers, so this file must not include our schema.
#include "data_maps.h"

#include <executorch/runtime/executor/merged_data_map.h>
#include <executorch/runtime/executor/pte_data_map.h>

#include <string_view>
#include <typeinfo>

namespace anodize {
namespace {

using executorch::runtime::internal::MergedDataMap;
using executorch::runtime::internal::PteDataMap;

// With both kinds of data, each method gets a MergedDataMap of its own, which keeps the two maps
// private. An explicit instantiation is the one place where C++ lets us name them.
DataMaps unmerge(const MergedDataMap& merged);

template <auto own, auto external>
struct Unmerge {
  friend DataMaps unmerge(const MergedDataMap& merged) { return {merged.*own, merged.*external}; }
};
template struct Unmerge<&MergedDataMap::second_, &MergedDataMap::first_>;

// Apple's dynamic_cast compares the addresses of type records, and ExecuTorch's dylib exports none
// for MergedDataMap. Names are the same in every library.
template <typename Map>
bool is(const executorch::runtime::NamedDataMap* map) {
  return map && std::string_view(typeid(*map).name()) == typeid(Map).name();
}

}  // namespace

DataMaps separate(const executorch::runtime::NamedDataMap* map) {
  if (is<MergedDataMap>(map)) {
    return unmerge(static_cast<const MergedDataMap&>(*map));
  }
  return is<PteDataMap>(map) ? DataMaps{map, nullptr} : DataMaps{nullptr, map};
}

}  // namespace anodize
