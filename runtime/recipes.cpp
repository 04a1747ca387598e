#include "recipes.h"

namespace anodize {
namespace {

using Texts = std::span<const uint32_t>;

void append(std::string& source, const schema::Program& program, Texts texts) {
  for (uint32_t text : texts) {
    source += program.texts()->Get(text)->string_view();
  }
}

void define(std::string& source, const flatbuffers::String& name, const std::string& value,
            bool may_be_defined) {
  if (may_be_defined) {
    source.append("#undef ").append(name.string_view()).append("\n");
  }
  source.append("#define ").append(name.string_view()).append(" ").append(value).append("\n");
}

void define_macros(std::string& source, const schema::Kernel& kernel, const Expressions& values,
                   bool may_be_defined) {
  for (size_t index = 0; kernel.macros() && index < kernel.macros()->size(); ++index) {
    const schema::Macro& macro = *kernel.macros()->Get(index);
    define(source, *macro.name(), std::to_string(values[macro.value()]), may_be_defined);
  }
}

std::shared_ptr<Library> empty_library(const schema::Program& program, uint32_t version) {
  auto library = std::make_shared<Library>();
  library->language_version = version;
  library->has_fast_math = program.math_mode() == schema::MathMode::Fast;
  return library;
}

const schema::Replacement* replacement_of(const schema::Kernel& kernel, const Expressions& values) {
  const schema::Replacement* other = kernel.replacement();
  return other && values[other->condition()] ? other : nullptr;
}

struct SharedLibrary {
  std::shared_ptr<Library> kernels;
  std::shared_ptr<Library> replacements;
};

std::vector<SharedLibrary> shared_libraries(const schema::Program& program,
                                            const Expressions& values) {
  std::vector<SharedLibrary> libraries(program.kernels()->size());
  for (const schema::Kernel* kernel : *program.kernels()) {
    const schema::Sharing* sharing = kernel->sharing();
    const auto add = [&](std::shared_ptr<Library>& library, const flatbuffers::String& entry,
                         Texts texts, uint32_t version) {
      if (!library) {
        library = empty_library(program, version);
        append(library->source, program, texts.first(texts.size() - sharing->own_texts()));
      }
      std::string& source = library->source;
      source += "\n";
      define_macros(source, *kernel, values, true);
      for (const flatbuffers::String* name : *sharing->names()) {
        define(source, *name, name->str() + sharing->suffix()->c_str(), true);
      }
      define(source, entry, entry.str() + sharing->suffix()->c_str(), true);
      source += "#line 1\n";
      append(source, program, texts.last(sharing->own_texts()));
    };
    if (sharing) {
      SharedLibrary& shared = libraries[sharing->library()];
      add(shared.kernels, *kernel->entry(), elements(kernel->source()), program.msl_version());
      if (const schema::Replacement* other = replacement_of(*kernel, values)) {
        add(shared.replacements, *other->entry(), elements(other->source()), other->msl_version());
      }
    }
  }
  return libraries;
}

}  // namespace

Recipe recipe_alone(const schema::Program& program, uint32_t index, const Expressions& values) {
  const schema::Kernel& kernel = *program.kernels()->Get(index);
  const auto function = [&](const auto* entry, const auto* texts, uint32_t version) {
    std::shared_ptr<Library> library = empty_library(program, version);
    define_macros(library->source, kernel, values, false);
    append(library->source, program, elements(texts));
    return Function(std::move(library), entry->str());
  };
  Recipe recipe{function(kernel.entry(), kernel.source(), program.msl_version()), std::nullopt};
  if (const schema::Replacement* other = replacement_of(kernel, values)) {
    recipe.replacement = {
        function(other->entry(), other->source(), other->msl_version()),
        function(other->probe_entry(), other->probe_source(), other->msl_version()),
        values[other->threads()]};
  }
  return recipe;
}

std::vector<Recipe> recipes_for(const schema::Program& program, std::span<const uint32_t> kernels,
                                const Expressions& values) {
  const std::vector<SharedLibrary> libraries = shared_libraries(program, values);
  std::vector<Recipe> recipes;
  for (uint32_t kernel : kernels) {
    Recipe& recipe = recipes.emplace_back(recipe_alone(program, kernel, values));
    if (const schema::Sharing* sharing = program.kernels()->Get(kernel)->sharing()) {
      recipe.kernel.library = libraries[sharing->library()].kernels;
      recipe.kernel.entry += sharing->suffix()->c_str();
      if (recipe.replacement) {
        recipe.replacement->kernel.library = libraries[sharing->library()].replacements;
        recipe.replacement->kernel.entry += sharing->suffix()->c_str();
      }
    }
  }
  return recipes;
}

}  // namespace anodize
