#include <executorch/runtime/core/exec_aten/util/scalar_type_util.h>
#include <executorch/runtime/core/exec_aten/util/tensor_dimension_limit.h>

#include <algorithm>
#include <string_view>

#include "expressions.h"
#include "payload.h"

namespace anodize {
namespace {

using executorch::aten::ScalarType;
using executorch::runtime::kTensorDimensionLimit;
using namespace schema;

constexpr uint32_t kFormatVersion = 1;
constexpr std::string_view kFeatures[] = {"context"};

// Parts of a flatbuffer may be shared, so a small file can describe a vast program. These limits
// bound the time and memory of a load.
constexpr size_t kMaxTables = 1 << 16;  // in any one list but the dispatches
constexpr size_t kMaxDispatches = 1 << 18;
constexpr size_t kMaxExpressions = 1 << 20;
constexpr size_t kMaxReferences = 1 << 23;   // indices of any kind, in the whole program
constexpr size_t kMaxSourceBytes = 1 << 28;  // of all kernels together
constexpr size_t kMaxNameBytes = 1 << 10;

Error within(size_t count, size_t limit, const char* things) {
  REQUIRE(count <= limit, InvalidProgram, "the program has %zu %s, and the limit is %zu", count,
          things, limit);
  return Error::Ok;
}

template <typename Enumeration>
Error known(Enumeration member, const char* name) {
  REQUIRE(member <= Enumeration::MAX, DelegateInvalidCompatibility,
          "the program uses %s %u, which this runtime does not know", name,
          static_cast<unsigned>(member));
  return Error::Ok;
}

Error short_name(const flatbuffers::String& name) {
  return within(name.size(), kMaxNameBytes, "bytes in one name");
}

Error identifier(const flatbuffers::String& name) {
  TRY(short_name(name));
  const auto allowed = [](char letter) {
    return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') ||
           (letter >= '0' && letter <= '9') || letter == '_';
  };
  REQUIRE(name.size() > 0 && std::all_of(name.c_str(), name.c_str() + name.size(), allowed),
          InvalidProgram, "the kernel or macro name \"%s\" is not an identifier", name.c_str());
  return Error::Ok;
}

class Validator {
 public:
  explicit Validator(const Program& program) : program_(program) {}

  Error check_program() {
    TRY(check_format());
    TRY(check_each(program_.inputs(), kMaxTables, "inputs"));
    TRY(check_each(program_.outputs(), kMaxTables, "outputs"));
    TRY(check_expressions());
    TRY(check_each(program_.checks(), kMaxTables, "checks"));
    TRY(check_each(program_.range_checks(), kMaxTables, "range checks"));
    TRY(check_each(program_.blobs(), kMaxTables, "blobs"));
    TRY(check_each(program_.states(), kMaxTables, "states"));
    TRY(check_each(program_.kernels(), kMaxTables, "kernels"));
    TRY(check_each(program_.dispatches(), kMaxDispatches, "dispatches"));
    return expression(program_.arena_length());
  }

 private:
  Error check_format() {
    REQUIRE(program_.version() >= 1 && program_.version() <= kFormatVersion,
            DelegateInvalidCompatibility,
            "the program has format version %u, and this runtime reads versions 1 to %u",
            program_.version(), kFormatVersion);
    const auto* features = program_.features();
    for (size_t index = 0; features && index < features->size(); ++index) {
      const char* feature = features->Get(index)->c_str();
      REQUIRE(std::ranges::count(kFeatures, feature) > 0, DelegateInvalidCompatibility,
              "the program needs the feature \"%s\", which this runtime does not have", feature);
    }
    return known(program_.math_mode(), "math mode");
  }

  Error check_expressions() {
    const auto& expressions = *program_.expressions();
    TRY(within(expressions.size(), kMaxExpressions, "expressions"));
    REQUIRE(reinterpret_cast<uintptr_t>(expressions.Data()) % alignof(Expression) == 0,
            InvalidProgram, "the program's expressions are misaligned");
    for (uint32_t position = 0; position < expressions.size(); ++position) {
      const Expression& item = *expressions.Get(position);
      TRY(check(item));
      for (uint32_t operand : operands(item)) {
        REQUIRE(operand < position, InvalidProgram,
                "expression %u uses expression %u, which does not come before it", position,
                operand);
      }
    }
    return Error::Ok;
  }

  Error check(const Expression& item) {
    switch (item.operation()) {
      case Operation::InputSize:
        TRY(input(item.a()));
        return index(item.b(), elements(input_at(item.a()).sizes()).size(), "dimension");
      case Operation::InputInteger:
        TRY(input(item.a()));
        REQUIRE(input_at(item.a()).kind() != Kind::Tensor, InvalidProgram,
                "the program reads the tensor input %u as a number", item.a());
        return Error::Ok;
      case Operation::InputElement:
        return integer_tensor(item.a());
      case Operation::Counter:
        return index(item.a(), program_.states()->size(), "state");
      case Operation::DeviceNamed:
        return text(item.a());
      default:
        return known(item.operation(), "operation");
    }
  }

  Error check(const Argument& argument) {
    TRY(known(argument.kind(), "argument kind"));
    const auto sizes = elements(argument.sizes());
    if (argument.kind() != Kind::Tensor) {
      TRY(within(sizes.size(), 0, "dimensions in a number"));
      return expression(argument.value());
    }
    REQUIRE(argument.dtype() == kAnyType ||
                executorch::runtime::isValid(static_cast<ScalarType>(argument.dtype())),
            InvalidProgram, "\"%s\" has the unknown dtype %d", argument.name()->c_str(),
            argument.dtype());
    TRY(within(sizes.size(), kTensorDimensionLimit, "dimensions in one tensor"));
    const auto order = elements(argument.dim_order());
    bool is_permutation = order.size() == sizes.size();
    for (size_t dimension = 0; is_permutation && dimension < sizes.size(); ++dimension) {
      is_permutation = std::count(order.begin(), order.end(), dimension) == 1;
    }
    REQUIRE(is_permutation, InvalidProgram, "the dim order of \"%s\" does not list its dimensions",
            argument.name()->c_str());
    return expressions(sizes);
  }

  Error check(const Check& item) {
    TRY(expression(item.condition()));
    return expressions(elements(item.values()));
  }

  Error check(const RangeCheck& item) {
    TRY(integer_tensor(item.input()));
    TRY(expression(item.minimum()));
    return expression(item.maximum());
  }

  Error check(const Blob& blob) { return short_name(*blob.key()); }

  Error check(const schema::State& state) {
    TRY(short_name(*state.name()));
    if (state.next() != -1) {
      TRY(expression(state.next()));
      REQUIRE(state.length() == sizeof(int64_t) && state.position_length() == 0, InvalidProgram,
              "the counter \"%s\" is not one 64-bit integer", state.name()->c_str());
    }
    if (state.initial_blob() == -1) {
      return Error::Ok;
    }
    return index(state.initial_blob(), program_.blobs()->size(), "blob");
  }

  Error check(const Macro& macro) {
    TRY(identifier(*macro.name()));
    TRY(add_source(*macro.name()));
    return expression(macro.value());
  }

  Error library(const flatbuffers::String& entry, const flatbuffers::Vector<uint32_t>& source) {
    TRY(identifier(entry));
    for (uint32_t part : source) {
      TRY(text(part));
      TRY(add_source(*program_.texts()->Get(part)));
    }
    return Error::Ok;
  }

  Error check(const Kernel& kernel) {
    TRY(library(*kernel.entry(), *kernel.source()));
    if (const Replacement* other = kernel.replacement()) {
      TRY(library(*other->entry(), *other->source()));
      TRY(library(*other->probe_entry(), *other->probe_source()));
      TRY(expression(other->condition()));
      TRY(expression(other->threads()));
    }
    if (const Sharing* sharing = kernel.sharing()) {
      TRY(check(*sharing, *kernel.source()));
      if (const Replacement* other = kernel.replacement()) {
        TRY(check(*sharing, *other->source()));
      }
    }
    return kernel.macros() ? check_each(kernel.macros(), kMaxTables, "macros") : Error::Ok;
  }

  Error check(const Sharing& sharing, const flatbuffers::Vector<uint32_t>& source) {
    TRY(index(sharing.library(), program_.kernels()->size(), "library"));
    TRY(within(sharing.own_texts(), source.size(), "texts that are one kernel's own"));
    TRY(identifier(*sharing.suffix()));
    for (const flatbuffers::String* name : *sharing.names()) {
      TRY(identifier(*name));
      TRY(add_source(*name));
      TRY(add_source(*sharing.suffix()));
    }
    return Error::Ok;
  }

  Error check(const Binding& binding) {
    TRY(known(binding.region(), "region"));
    TRY(known(binding.access(), "access"));
    TRY(expression(binding.offset()));
    TRY(expression(binding.length()));
    switch (binding.region()) {
      case Region::Input:
        return input(binding.index());
      case Region::Output:
        return index(binding.index(), program_.outputs()->size(), "output");
      case Region::Weight:
        REQUIRE(binding.access() == Access::Read, InvalidProgram, "the program writes to a weight");
        return index(binding.index(), program_.blobs()->size(), "blob");
      case Region::State:
        return index(binding.index(), program_.states()->size(), "state");
      case Region::Arena:
      case Region::Fault:
        return Error::Ok;
    }
  }

  Error check(const Dispatch& dispatch) {
    const auto parameters = elements(dispatch.parameters());
    const size_t free_slots = kBufferSlots - (parameters.empty() ? 0 : 1);
    TRY(check_each(dispatch.bindings(), free_slots, "bindings in one dispatch"));
    TRY(within(parameters.size(), kMaxParameters, "parameters in one dispatch"));
    TRY(expressions(parameters));
    REQUIRE(dispatch.threadgroups()->size() == 3, InvalidProgram,
            "a dispatch has a grid of %u dimensions, not 3", dispatch.threadgroups()->size());
    TRY(expressions(elements(dispatch.threadgroups())));
    TRY(expression(dispatch.threads()));
    TRY(expression(dispatch.guard()));
    TRY(expression(dispatch.traffic()));
    TRY(text(dispatch.label()));
    TRY(text(dispatch.module_()));
    return index(dispatch.kernel(), program_.kernels()->size(), "kernel");
  }

  template <typename List>
  Error check_each(const List* list, size_t limit, const char* things) {
    TRY(within(list->size(), limit, things));
    for (const auto* item : *list) {
      TRY(check(*item));
    }
    return Error::Ok;
  }

  Error index(uint32_t position, size_t count, const char* thing) {
    REQUIRE(position < count, InvalidProgram, "the program refers to %s %u, and has only %zu",
            thing, position, count);
    return within(++references_, kMaxReferences, "references");
  }

  Error expression(uint32_t position) {
    return index(position, program_.expressions()->size(), "expression");
  }

  Error expressions(std::span<const uint32_t> positions) {
    for (uint32_t position : positions) {
      TRY(expression(position));
    }
    return Error::Ok;
  }

  Error text(uint32_t position) { return index(position, program_.texts()->size(), "text"); }
  Error input(uint32_t position) { return index(position, program_.inputs()->size(), "input"); }
  const Argument& input_at(uint32_t position) const { return *program_.inputs()->Get(position); }

  Error integer_tensor(uint32_t position) {
    TRY(input(position));
    const Argument& argument = input_at(position);
    const auto dtype = static_cast<ScalarType>(argument.dtype());
    REQUIRE(argument.kind() == Kind::Tensor && executorch::runtime::isIntegralType(dtype, true),
            InvalidProgram, "the program reads input %u as a tensor of integers", position);
    return Error::Ok;
  }

  Error add_source(const flatbuffers::String& source) {
    source_bytes_ += source.size();
    return within(source_bytes_, kMaxSourceBytes, "bytes of kernel source");
  }

  const Program& program_;
  size_t references_ = 0;
  size_t source_bytes_ = 0;
};

}  // namespace

Error validate(const Program& program) {
  return Validator(program).check_program();
}

}  // namespace anodize
