// What a model does once, when it is opened.
#include <executorch/runtime/platform/runtime.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>

#include "model.h"

namespace anodize::text {
namespace {

using executorch::aten::ScalarType;
using executorch::extension::Module;
using namespace executorch::runtime;

bool exists(const std::string& path) {
  return access(path.c_str(), F_OK) == 0;
}

// As `find_weights` in backend/anodize/pte.py.
std::string weights_beside(const std::string& pte) {
  const size_t dot = pte.find_last_of("./");
  const std::string stem = dot != pte.npos && pte[dot] == '.' ? pte.substr(0, dot) : pte;
  const std::string current = (pte.ends_with(".pte") ? stem : pte) + ".ptd";
  return !exists(current) && exists(stem + ".ptd") ? stem + ".ptd" : current;
}

Status check_readable(const std::string& path) {
  EXPECT(access(path.c_str(), R_OK) == 0, BAD_FILE, "cannot read %s: %s", path.c_str(),
         std::strerror(errno));
  return ANODIZE_OK;
}

const char* describe(int64_t task) {
  switch (task) {
    case ANODIZE_TASK_LANGUAGE:
      return "a language model";
    case ANODIZE_TASK_EMBEDDING:
      return "a sentence embedding model";
    case ANODIZE_TASK_SPEECH:
      return "a speech recognition model";
    default:
      return "a model of an unknown task";
  }
}

}  // namespace

Status Model::open(const char* pte, const char* ptd, int32_t wanted_context,
                   AnodizeTask wanted_task) {
  static std::atomic<uint64_t> opened = 0;
  [[maybe_unused]] static const bool is_initialized = (runtime_init(), true);
  PASS(status_of(static_cast<Error>(anodize_register())));
  pte_ = pte;
  wanted_context_ = wanted_context;
  wanted_task_ = wanted_task;
  name_ = "anodize_text " + std::to_string(opened++);
  PASS(check_readable(pte_));
  if (ptd) {
    return load(ptd);
  }
  const std::string beside = weights_beside(pte_);
  if (!exists(beside)) {
    const Status status = load("");
    EXPECT(!lacks_weights_, BAD_FILE, "%s keeps its weights in %s, which is missing", pte,
           beside.c_str());
    return status;
  }
  const Status status = load(beside);
  if (status == ANODIZE_OK) {
    return status;
  }
  // The .ptd may be left over from another export, and not be needed.
  const std::string cause = anodize_text_error();
  const Status alone = load("");
  return lacks_weights_ ? fail(status, "%s", cause.c_str()) : alone;
}

Status Model::load(const std::string& ptd) {
  ptd_ = ptd;
  step_ = sample_ = nullptr;
  lacks_weights_ = false;
  if (!ptd.empty()) {
    PASS(check_readable(ptd));
  }
  anodize_clear_error();
  module_ = std::make_unique<Module>(pte_, ptd, Module::LoadMode::Mmap);
  const Error error = module_->load(Program::Verification::InternalConsistency);
  EXPECT(error == Error::Ok, BAD_FILE, "%s is damaged, or was not written by ExecuTorch (%s)",
         (ptd.empty() ? pte_ : ptd).c_str(), cause_of(error));
  std::vector<int64_t> tasks;
  PASS(integers("get_task", tasks));
  task_ = tasks.empty() ? int64_t{ANODIZE_TASK_LANGUAGE} : tasks[0];
  EXPECT(!tasks.empty() || has_method("get_max_context_len"), BAD_FILE,
         "%s is not %s from `anodize export`", pte_.c_str(), describe(wanted_task_));
  PASS(expect_task(wanted_task_));
  if (task_ == ANODIZE_TASK_EMBEDDING) {
    return load_embedding();
  }
  PASS(read_constants());
  if (task_ == ANODIZE_TASK_SPEECH) {
    PASS(load_speech());
  }
  if (has_method("sample")) {
    PASS(load_vision());
    PASS(load_method("step", feature_width > 0 ? 4 : 3, step_));
    PASS(load_method("sample", 4, sample_));
  } else {
    PASS(load_method("forward", 2, step_));
  }
  return read_shapes();
}

Status Model::expect_task(AnodizeTask wanted) const {
  EXPECT(task_ == wanted, BAD_FILE, "%s is %s, not %s", pte_.c_str(), describe(task_),
         describe(wanted));
  return ANODIZE_OK;
}

Status Model::load_embedding() {
  std::vector<int64_t> counts;
  PASS(integers("get_vocab_size", counts));
  PASS(integers("get_closing_tokens", counts));
  PASS(load_method("forward", 2, step_));
  const MethodMeta meta = step_->method_meta();
  const auto input = meta.input_tensor_meta(0)->sizes();
  const auto output = meta.output_tensor_meta(0)->sizes();
  EXPECT(counts.size() == 2 && input.size() == 2 && input[0] > 0 && input[1] > 0 &&
             output.size() == 2 && output[1] > 0,
         BAD_FILE, "%s is damaged: it does not give a vector for each text", pte_.c_str());
  vocabulary = counts[0];
  closing_tokens = counts[1];
  max_rows = input[0];
  context = max_context = input[1];
  dimensions = output[1];
  return ANODIZE_OK;
}

Status Model::load_speech() {
  speech_sizes.clear();
  speech_tokens.clear();
  PASS(integers("get_speech_sizes", speech_sizes));
  PASS(integers("get_speech_tokens", speech_tokens));
  Method* loaded;
  PASS(load_method("spectrogram", 1, loaded));
  return load_method("listen", 2, loaded);
}

Status Model::load_vision() {
  feature_width = 0;
  if (!has_method("get_image_rule")) {
    return ANODIZE_OK;
  }
  std::span<const uint8_t> rule;
  PASS(bytes("get_image_rule", rule));
  PASS(image_rule.read(rule));
  Method* loaded;
  PASS(load_method("resample", 2, loaded));
  PASS(load_method("see", 2, loaded));
  const auto features = loaded->method_meta().output_tensor_meta(0)->sizes();
  EXPECT(features.size() == 2 && features[1] > 0, BAD_FILE,
         "%s is damaged: its image encoder gives no features", pte_.c_str());
  feature_width = features[1];
  return ANODIZE_OK;
}

// Asking for a method that is absent would log an error.
bool Model::has_method(std::string_view name) const {
  const auto program = module_->program();
  for (size_t index = 0; index < program->num_methods(); ++index) {
    if (const auto found = program->get_method_name(index); found.ok() && *found == name) {
      return program->method_meta(*found).ok();
    }
  }
  return false;
}

Status Model::load_method(const char* name, size_t inputs, Method*& method) {
  BackendOptions<2> ours;
  ours.set_option("context", static_cast<int>(context));
  ours.set_option("name", name_.c_str());
  LoadBackendOptionsMap options;
  options.set_options("AnodizeBackend", ours.view());
  const Error error = module_->load_method(name, nullptr, nullptr, &options);
  // Weights that are damaged get the same error, but another message.
  lacks_weights_ = error == Error::InvalidExternalData && std::strstr(cause_of(error), "missing");
  if (error != Error::Ok) {
    const bool is_memory = status_of(error) == ANODIZE_OUT_OF_MEMORY;
    const Status status = is_memory               ? ANODIZE_OUT_OF_MEMORY
                          : anodize_device_name() ? ANODIZE_BAD_FILE
                                                  : ANODIZE_GPU_UNAVAILABLE;
    return fail(status, "cannot load %s: %s", pte_.c_str(), cause_of(error));
  }
  // Module::execute would copy every input, and the logits are one.
#pragma clang diagnostic ignored "-Wdeprecated-declarations"
  method = *module_->method(name);
  const MethodMeta meta = method->method_meta();
  bool fits =
      meta.num_inputs() == inputs && meta.num_outputs() == 1 && meta.output_tensor_meta(0).ok();
  for (size_t index = 0; fits && index < inputs; ++index) {
    const auto input = meta.input_tensor_meta(index);
    fits = input.ok() && input->is_memory_planned();
  }
  EXPECT(fits, BAD_FILE, "the method %s of %s is not %s's", name, pte_.c_str(), describe(task_));
  return ANODIZE_OK;
}

Status Model::read_constants() {
  std::vector<int64_t> contexts, chunks, ends, limits;
  PASS(integers("get_max_context_len", contexts));
  PASS(integers("get_max_seq_len", chunks));
  PASS(integers("get_eos_ids", ends));
  PASS(integers("get_rollback", limits));
  EXPECT(contexts.size() == 1 && chunks.size() == 1 && 1 <= chunks[0] && chunks[0] <= contexts[0] &&
             contexts[0] < INT32_MAX,
         BAD_FILE, "%s is not a language model from `anodize export`", pte_.c_str());
  EXPECT(0 <= wanted_context_ && wanted_context_ <= contexts[0], BAD_ARGUMENT,
         "the context must be from 1 to the %d tokens that %s was exported with, not %d",
         static_cast<int>(contexts[0]), pte_.c_str(), wanted_context_);
  max_context = contexts[0];
  context = wanted_context_ > 0 ? wanted_context_ : max_context;
  chunk = std::min<size_t>(chunks[0], context);
  end_tokens.assign(ends.begin(), ends.end());
  if (limits.size() == 2) {
    rollback = Rollback{static_cast<size_t>(limits[0]), static_cast<size_t>(limits[1])};
    std::span<const uint8_t> text;
    PASS(bytes("get_state_layouts", text));
    layouts_.assign(reinterpret_cast<const char*>(text.data()), text.size());
  }
  return ANODIZE_OK;
}

Status Model::read_shapes() {
  const MethodMeta meta = step_->method_meta();
  const TensorInfo output = *meta.output_tensor_meta(0);
  const ScalarType type = output.scalar_type();
  const bool is_half = type == ScalarType::Half || type == ScalarType::BFloat16;
  EXPECT(output.sizes().size() == 2 && output.sizes()[1] > 0 &&
             (type == ScalarType::Float || (is_half && !sample_)),
         BAD_FILE, "%s does not give a language model's logits", pte_.c_str());
  vocabulary = output.sizes()[1];
  max_rows = std::clamp<size_t>(output.sizes()[0], 1, chunk);
  EXPECT(!sample_ ||
             sample_->method_meta().output_tensor_meta(0)->nbytes() >= max_rows * sizeof(Choice),
         BAD_FILE, "the sampler of %s does not fit its model", pte_.c_str());
  return ANODIZE_OK;
}

// None if the file has no such method.
Status Model::integers(const char* method, std::vector<int64_t>& values) {
  if (!has_method(method)) {
    return ANODIZE_OK;
  }
  const auto outputs = module_->execute(method);
  EXPECT(outputs.ok(), BAD_FILE, "%s is damaged: %s fails", pte_.c_str(), method);
  for (const EValue& output : *outputs) {
    EXPECT(output.isInt(), BAD_FILE, "%s is damaged: %s gives no integer", pte_.c_str(), method);
    values.push_back(output.toInt());
  }
  return ANODIZE_OK;
}

Status Model::bytes(const char* method, std::span<const uint8_t>& bytes) {
  std::lock_guard lock(mutex_);
  EXPECT(has_method(method) && module_->method_meta(method)->num_inputs() == 0, BAD_ARGUMENT,
         "%s has no constant method %s", pte_.c_str(), method);
  const auto output = module_->get(method);
  EXPECT(output.ok(), BAD_FILE, "%s is damaged: %s fails", pte_.c_str(), method);
  EXPECT(output->isTensor() && output->toTensor().scalar_type() == ScalarType::Byte, BAD_ARGUMENT,
         "the method %s does not give bytes", method);
  bytes = {output->toTensor().const_data_ptr<uint8_t>(), output->toTensor().nbytes()};
  return ANODIZE_OK;
}

// The table has a line "name outer slots" for each such state, and starts with a line break.
Layout Model::layout_of(const AnodizeState& state) const {
  const std::string key = std::string("\n") + state.name + " ";
  const size_t line = layouts_.find(key);
  if (line == layouts_.npos) {
    return {};
  }
  char* next = nullptr;
  const size_t outer = std::strtoul(layouts_.c_str() + line + key.size(), &next, 10);
  const size_t most_slots = std::strtoul(next, nullptr, 10);
  const size_t slots = std::min(most_slots, context);
  const bool divides =
      outer > 0 && slots > 0 && state.length % outer == 0 && state.length / outer % slots == 0;
  return divides ? Layout{outer, slots, most_slots < max_context} : Layout{};
}

bool Model::is_own_file(const char* path) const {
  struct stat file, own;
  const auto is = [&](const std::string& other) {
    return stat(other.c_str(), &own) == 0 && own.st_dev == file.st_dev && own.st_ino == file.st_ino;
  };
  return stat(path, &file) == 0 && (is(pte_) || is(ptd_));
}

Status Model::create_stream(AnodizeStream*& stream) const {
  return status_of(static_cast<Error>(anodize_stream_create(name_.c_str(), &stream)));
}

}  // namespace anodize::text
